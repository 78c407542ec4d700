"""The mixture-of-experts block that most families share."""

from dataclasses import dataclass

from berth.models.decoder import FeedForward
from berth.models.layers import LinearSpec, MoESpec
from berth.models.operations import Operations, Tensor


def declare_router(
    name: str, num_experts: int, hidden_size: int, *, bias: bool = False
) -> LinearSpec:
    """Declare a router. Quantizing its weights would change which experts are chosen."""
    return LinearSpec({name: num_experts}, hidden_size, bias=bias, min_bits=32)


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
