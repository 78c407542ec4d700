"""Downloads the models that tests need before they lose the network under tests/offline."""

from tests.support import checkpoints, speech

if __name__ == "__main__":
    for name in (checkpoints.SMALL, checkpoints.EMBEDDER, speech.TINY):
        checkpoints.download(name)
    speech.synthesize_speech("Hello.")  # downloads the voice
