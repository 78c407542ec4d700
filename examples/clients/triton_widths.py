"""One clip at width 3 and then at width 1, through Triton's own client.

berth run openai/whisper-base --name whisper -- python triton_widths.py CLIP.wav [HOST:PORT]
"""

import sys
import wave

import numpy as np
import tritonclient.grpc as triton

with wave.open(sys.argv[1]) as clip:
    if (clip.getnchannels(), clip.getsampwidth(), clip.getframerate()) != (1, 2, 16000):
        sys.exit("The clip must be mono, of 16 bits, at 16 kHz.")
    samples = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")[None] / np.float32(32768)

client = triton.InferenceServerClient(sys.argv[2] if sys.argv[2:] else "127.0.0.1:8001")
audio = triton.InferInput("WAV", samples.shape, "FP32").set_data_from_numpy(samples)
for width in (3, 1):
    beams = triton.InferInput("NUM_BEAMS", (1, 1), "INT32").set_data_from_numpy(np.int32([[width]]))
    print(width, client.infer("whisper", [audio, beams]).as_numpy("TRANSCRIPTS")[0].decode())
