"""A checkpoint's `quantization_config`: how large its weights are, and which are left alone."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, model_validator

from berth.checkpoints.shape import MatrixRole, Quantization
from berth.utils.files import drop_nulls

FP8 = Quantization("fp8", 8)
AWQ = Quantization("awq", 4 + (16 + 4) / 128, 128)
_ROLE_WORDS: dict[MatrixRole, str] = {
    "attention": r"self_attn(\.[qkvo]_proj)?",
    "recurrent": r"linear_attn(\.(in_proj_qkvz?|out_proj))?",
    "shared_expert": r"shared_experts?(\.\w+_proj)?",
    "mlp": r"mlp\.(up|down|gate_up)_proj",
}


class _Scheme(BaseModel):
    bits: int = Field(0, validation_alias=AliasChoices("bits", "w_bit", "num_bits"), ge=1, le=32)
    group_size: int = Field(
        0, validation_alias=AliasChoices("group_size", "q_group_size"), ge=-1, le=2**20
    )
    block: tuple[PositiveInt, PositiveInt] = Field(
        (1, 1), validation_alias=AliasChoices("weight_block_size", "block_structure")
    )
    type: str = "int"

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, content: Any) -> Any:
        return drop_nulls(content)


class _Group(BaseModel):
    weights: _Scheme | None = None


class QuantizationConfig(_Scheme):
    quant_method: str = ""
    quant_algo: str = ""
    load_in_4bit: bool = False
    config_groups: dict[str, _Group] = {}
    kv_cache_scheme: _Scheme | str | None = None
    exempt: list[str] = Field(
        [],
        validation_alias=AliasChoices(
            "modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"
        ),
    )

    def scheme(self) -> Quantization | None:
        """None for a method that Berth does not know, and that does not give its bits."""
        method = self.quant_method.lower()
        weights = next((g.weights for g in self.config_groups.values() if g.weights), self)
        output_step, input_step = weights.block
        group = max(weights.group_size, 0)
        is_float = weights.type == "float"
        if "fp8" in method or self.quant_algo == "FP8" or (is_float and weights.bits == 8):
            scale_bits = 32 / (input_step * output_step) if input_step > 1 else 0
            return Quantization("fp8", 8 + scale_bits, input_step, output_step)
        if method == "mxfp4":
            return Quantization("mxfp4", 4 + 8 / 32)  # its engines pad each part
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

    def exemptions(self) -> Iterator[tuple[MatrixRole, int | None]]:
        """Each with its layer, or None for all. Entries are never run as patterns."""
        if self.quant_method.lower() == "mxfp4":
            yield from ((role, None) for role in _ROLE_WORDS)
        for entry in self.exempt:
            name = re.sub(r"[\\$]", "", entry[:200]).rstrip(".*")
            layer = re.search(r"layers\.([0-9]{1,6})(\.|$)", name)
            if re.search("mtp|vis(ual|ion)|audio", name):
                continue
            for role, words in _ROLE_WORDS.items():
                if re.search(f"{words}$", name) or (layer and not layer[2]):
                    yield role, int(layer[1]) if layer else None
