"""The mixture-of-experts block that most families share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from berth.models.decoder import MLP_NAMES, FeedForward, declare_mlp
from berth.models.layers import Activation, FusedRows, LinearSpec, MoESpec
from berth.models.operations import Operations, Tensor


def declare_router(
    name: str, num_experts: int, hidden_size: int, *, bias: bool = False
) -> LinearSpec:
    """Declare a router. Quantizing its weights would change which experts are chosen."""
    return LinearSpec({name: num_experts}, hidden_size, bias=bias, min_bits=32)


def check_expert_groups(num_experts: int, num_groups: int, top_k_groups: int, top_k: int) -> None:
    """Raise ValueError for a grouped router that could not choose, in DeepSeek's config keys."""
    group_size, remainder = divmod(num_experts, num_groups)
    if remainder or (num_groups > 1 and group_size < 2):
        raise ValueError("n_group should divide n_routed_experts into groups of two or more")
    if top_k_groups > num_groups:
        raise ValueError("topk_group should be at most n_group")
    if not 0 < top_k <= top_k_groups * group_size:
        limit = "n_routed_experts / n_group * topk_group"
        raise ValueError(f"num_experts_per_tok should be from 1 to {limit}")


def declare_experts(
    prefix: str,
    num_experts: int,
    hidden_size: int,
    inner_size: int,
    *,
    names: Sequence[str] = MLP_NAMES,
    activation: Activation = Activation.SILU_AND_MUL,
    bias: bool = False,
    is_interleaved: bool = False,
    is_stack_transposed: bool = False,
) -> tuple[LinearSpec, LinearSpec]:
    """Declare the two matrix products of the experts in the module `prefix`.

    A checkpoint has either a module `PREFIX.INDEX.NAME` for each of `names`, or the stacks that
    transformers keeps in memory: `PREFIX.gate_up_proj` (`up_proj` without a gate) and
    `PREFIX.down_proj`.

    Args:
        is_interleaved: The rows of `gate_up_proj` alternate between the gate and the up projection.
        is_stack_transposed: As in `FusedRows`.
    """

    def add_stack(spec: LinearSpec, name: str) -> LinearSpec:
        fused, total, count = {}, spec.out_features, len(spec.parts)
        for index, (part, size) in enumerate(spec.parts.items()):
            rows = range(total)[index::count] if is_interleaved else range(total)[index * size :]
            module = f"{prefix}.*.{name}"
            fused[part] = FusedRows(
                module, total, rows[:size], is_stack_transposed=is_stack_transposed
            )
        return replace(spec, fused=fused)

    first, down = declare_mlp(
        f"{prefix}.*",
        hidden_size,
        inner_size,
        names=names,
        activation=activation,
        bias=bias,
        num_experts=num_experts,
    )
    first_name = "gate_up_proj" if activation.is_gated else "up_proj"
    return add_stack(first, first_name), add_stack(down, "down_proj")


@dataclass
class SparseMoeBlock:
    """A router, the experts that it chooses among, and perhaps one that every token goes to."""

    router: LinearSpec
    experts: MoESpec
    shared_expert: FeedForward | None = None

    def forward(self, ops: Operations, x: Tensor, residual: Tensor | None) -> Tensor:
        if self.shared_expert:
            residual = self.shared_expert.forward(ops, x, residual)
        return ops.fused_moe(x, ops.linear(x, self.router), self.experts, residual)
