"""Writes a GGUF of random weights in seconds, where converting and quantizing would take minutes.

    python random_gguf.py CONVERTER QUANTIZER TYPE OUTPUT CHECKPOINT [CONVERTER_FLAG...]

llama.cpp's converter gives the metadata, the shapes and the float32 tensors, and
`llama-quantize --dry-run` gives each tensor's type. The other tensors are then filled from a pool
of noise that ggml has quantized, so the checkpoint's large matrices are never read.

This runs in a process of its own, because it needs the converter's copy of the `gguf` package.
"""

import ctypes
import functools
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

_POOL_ROWS, _POOL_COLUMNS = 8192, 256
_DEVIATION = 0.02
# With small embeddings, random layers give a sequence's tokens nearly the same hidden state, and a
# router sends them all to the same experts. Tied embeddings stay small, since they are the LM head.
_UNTIED_EMBEDDING_DEVIATION = 2.0


@functools.cache
def _quantize_noise(quantizer: Path, ggml_type: int, deviation: float) -> np.ndarray:
    """Returns [pool rows, bytes in a row]."""
    (library, *_) = quantizer.resolve().parent.parent.glob("[bl]i[nb]/libggml-base.*")
    quantize = ctypes.CDLL(str(library)).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    quantize.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    quantize.restype = ctypes.c_size_t
    size = (_POOL_ROWS, _POOL_COLUMNS)
    noise = np.random.default_rng(0).standard_normal(size, np.float32) * np.float32(deviation)
    out = np.empty(noise.nbytes, np.uint8)
    num_bytes = quantize(ggml_type, noise.ctypes.data, out.ctypes.data, 0, *size, None)
    return out[:num_bytes].reshape(_POOL_ROWS, -1)


def _choose_types(quantizer: Path, file: Path, file_type: str) -> dict[str, str]:
    """Returns the new type of each tensor that llama-quantize would convert."""
    command = [quantizer, "--dry-run", file, file_type]
    log = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    types = dict(re.findall(r"\] +(\S+) +- \[.* MiB -> .* MiB \((\w+)\)", log.stderr))
    if not types:
        sys.exit(f"llama-quantize named no tensor's type:\n{log.stderr[-2000:]}")
    return types


def main() -> None:
    converter, quantizer, file_type, output, *arguments = sys.argv[1:]
    sys.path[0] = str(Path(converter).parent)
    sys.path.insert(1, str(Path(converter).with_name("gguf-py")))
    import gguf
    from conversion.qwen import Qwen3_5TextModel

    # The converter would merge Qwen3.5's projections, and llama.cpp's forks cannot load those.
    Qwen3_5TextModel._SHARED_INPUT_MERGES = ()

    def write_tensors(original: gguf.GGUFWriter, **_: object) -> None:
        # llama-quantize reads only the header, so its input is a sparse file.
        original.write_ti_data_to_file()
        (tensors,), (file,) = original.tensors, original.fout
        file.truncate(file.tell() + sum(each.nbytes + 64 for each in tensors.values()))
        types = _choose_types(Path(quantizer), Path(file.name), file_type)

        writer = gguf.GGUFWriter(output, original.arch)
        writer.kv_data, writer.tensors = original.kv_data, original.tensors
        file_type_id = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
        writer.kv_data[0][gguf.Keys.General.FILE_TYPE].value = file_type_id
        for name, tensor in tensors.items():
            if name in types:
                tensor.dtype = gguf.GGMLQuantizationType[types[name].upper()]
                block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor.dtype]
                tensor.nbytes = int(np.prod(tensor.shape)) // block_size * block_bytes
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        (file,), rng = writer.fout, np.random.default_rng(0)
        for name, tensor in tensors.items():
            writer.write_padding(file, file.tell())
            if tensor.dtype == gguf.GGMLQuantizationType.F32:
                tensor.tensor.tofile(file)
                continue
            is_untied = name == "token_embd.weight" and "output.weight" in tensors
            deviation = _UNTIED_EMBEDDING_DEVIATION if is_untied else _DEVIATION
            pool = _quantize_noise(Path(quantizer), tensor.dtype, deviation)
            for start in range(0, tensor.nbytes, pool.nbytes):
                file.write(rng.permutation(pool).reshape(-1)[: tensor.nbytes - start])
        writer.write_padding(file, file.tell())
        writer.close()

    gguf.GGUFWriter.write_tensors_to_file = write_tensors
    with tempfile.TemporaryDirectory(dir=Path(output).parent) as folder:
        sys.argv = [converter, *arguments, "--outtype", "bf16", "--outfile", f"{folder}/bf16.gguf"]
        runpy.run_path(converter, run_name="__main__")


if __name__ == "__main__":
    main()
