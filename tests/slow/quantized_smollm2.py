"""SmolLM2 in six quantizations, against llama-server. `make test-gguf` runs this, and CI does not.

Both engines round a quantized matrix's inputs to 8 bits, each in its own way. To show that nothing
else differs, llama-server also runs the file's decoded weights in float32.
"""

import pytest

from berth.checkpoints.store import open_checkpoint
from tests.support import gguf_conversion as conversion

PROSE = conversion.PROSE
LENGTHS = range(4, 200, 8)


@pytest.fixture(scope="module")
def converted(smollm, llama_cpp_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    for file in smollm.iterdir():
        (folder / file.name).symlink_to(file)
    conversion.convert(llama_cpp_source, {folder: ()})
    return folder / "model.gguf"


@pytest.mark.parametrize("file_type", ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS"])
def test_log_probabilities_match_llama_server(converted, file_type):
    path = conversion.quantize(converted, file_type)
    decoded = conversion.quantize(path, "F32")
    token_ids = open_checkpoint(path).tokenizer().encode(PROSE.read_text()).ids[: LENGTHS.stop]
    mean_errors = {}
    for precision, file in (("stored", path), ("float32", decoded)):
        logprobs = conversion.compute_logprobs(path, token_ids, precision)
        (errors,) = conversion.compare_with_llama_server(file, token_ids, LENGTHS, logprobs, top=5)
        mean_errors[precision] = float(errors.mean())
    decoded.unlink()
    print(f"\n{file_type}: the mean differences are {mean_errors}")
    assert mean_errors["stored"] < 0.15 and mean_errors["float32"] < 0.005
