"""A checkpoint's `quantization_config`: how large its weights are, and which are unquantized."""

import re
from collections.abc import Iterator

from pydantic import Field, PositiveInt

from berth.checkpoints.dimensions import any_key
from berth.checkpoints.shape import MatrixRole, Quantization
from berth.utils.validation import JsonSection

FP8 = Quantization("fp8", 8)
AWQ = Quantization("awq", 4 + (16 + 4) / 128, 128)
# How the name of a module ends, for each role that a config can leave unquantized.
_MODULE_PATTERNS: dict[MatrixRole, str] = {
    "attention": r"self_attn(\.[qkvo]_proj)?",
    "recurrent": r"linear_attn(\.(in_proj_qkvz?|out_proj))?",
    "shared_expert": r"shared_experts?(\.\w+_proj)?",
    "mlp": r"mlp\.(up|down|gate_up)_proj",
}


class _Scheme(JsonSection):
    bits: int = any_key("bits", "w_bit", "num_bits", default=0, ge=1, le=32)
    group_size: int = any_key("group_size", "q_group_size", default=0, ge=-1, le=2**20)
    block_shape: tuple[PositiveInt, PositiveInt] = any_key(
        "weight_block_size", "block_structure", default=(1, 1)
    )
    type: str = "int"


class _ConfigGroup(JsonSection):
    weights: _Scheme | None = None


class QuantizationConfig(_Scheme):
    """The keys that AWQ, GPTQ, FP8, compressed-tensors, ModelOpt and bitsandbytes write."""

    quant_method: str = ""
    quant_algo: str = ""
    load_in_4bit: bool = False
    config_groups: dict[str, _ConfigGroup] = Field({})
    kv_cache_scheme: _Scheme | str | None = None
    ignored_modules: list[str] = any_key(
        "modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", default=[]
    )

    def to_quantization(self) -> Quantization | None:
        """Return the scheme, or None for an unknown method that does not state its bits."""
        method = self.quant_method.lower()
        weights = next((g.weights for g in self.config_groups.values() if g.weights), self)
        block_outputs, block_inputs = weights.block_shape
        group = max(weights.group_size, 0)
        is_float = weights.type == "float"
        if "fp8" in method or self.quant_algo == "FP8" or (is_float and weights.bits == 8):
            scale_bits = 32 / (block_inputs * block_outputs) if block_inputs > 1 else 0
            return Quantization("fp8", 8 + scale_bits, block_inputs)
        if method == "mxfp4":
            return Quantization("mxfp4", 4 + 8 / 32)  # Engines pad each shard, so any size works.
        if "FP4" in self.quant_algo or (is_float and weights.bits == 4):
            return Quantization("fp4", 4 + 8 / (group or 16), group or 16)
        if method == "bitsandbytes":
            return Quantization(method, 4 + 32 / 64 if self.load_in_4bit else 8)
        if method in ("awq", "gptq"):
            group = group if weights.group_size else 128
        elif not weights.bits:
            return None
        bits = weights.bits or 4
        return Quantization(method, bits + ((16 + bits) / group if group else 0), group or 1)

    def find_unquantized(self) -> Iterator[tuple[MatrixRole, int | None]]:
        """Yield each unquantized role with its layer, or with None if that is every layer.

        An entry may be a regular expression. It is read as text and never run, since a pattern
        from a file could take forever.
        """
        if self.quant_method.lower() == "mxfp4":
            yield from ((role, None) for role in _MODULE_PATTERNS)
        for entry in self.ignored_modules:
            name = re.sub(r"[\\$]", "", entry[:200]).rstrip(".*")
            layer = re.search(r"layers\.([0-9]{1,6})(\.|$)", name)
            if re.search("mtp|vis(ual|ion)|audio", name):
                continue
            for role, pattern in _MODULE_PATTERNS.items():
                if re.search(f"{pattern}$", name) or (layer and not layer[2]):
                    yield role, int(layer[1]) if layer else None
