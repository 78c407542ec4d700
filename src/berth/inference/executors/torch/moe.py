"""A mixture of experts in PyTorch. Scores and the weighted sum are computed in float32."""

import torch
from torch import Tensor

from berth.inference.executors.torch.weights import DeviceWeights
from berth.models.layers import MoESpec


class MixtureOfExperts:
    """Runs each expert once on its tokens. The host reads their counts, so no graph can hold it."""

    def __init__(self, spec: MoESpec, weights: DeviceWeights) -> None:
        self._spec = spec
        self._experts = [
            (weights.load_linear(spec.gate_up_proj, i), weights.load_linear(spec.down_proj, i))
            for i in range(spec.down_proj.num_experts)
        ]
        self._selection_bias, self._expert_scales = (
            weights.load_parameter(parameter).flatten() if parameter else None
            for parameter in (spec.selection_bias, spec.expert_scales)
        )

    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        top_k = self._spec.top_k
        weights, expert_ids = self._route(router_logits.float())
        # Sort the (token, choice) pairs by expert, so that each expert runs once.
        order = expert_ids.flatten().argsort()
        counts = expert_ids.flatten().bincount(minlength=len(self._experts)).tolist()
        outputs = x.new_empty(len(order), self._spec.down_proj.output_width)
        for (gate_up, down), pairs in zip(self._experts, order.split(counts), strict=True):
            if len(pairs):
                outputs[pairs] = down(gate_up(x[pairs // top_k]))
        weighted: Tensor = outputs.unflatten(0, (len(x), top_k)) * weights[:, :, None]
        return weighted.sum(1).to(x.dtype)

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and the ids of each token's experts, both [tokens, top_k]."""
        spec = self._spec
        scores = logits.softmax(1) if spec.scoring == "softmax" else logits.sigmoid()
        ranking = scores if self._selection_bias is None else scores + self._selection_bias
        if spec.top_k_groups < spec.num_groups:
            groups = ranking.unflatten(1, (spec.num_groups, len(self._experts) // spec.num_groups))
            group_scores = groups.topk(min(2, groups.shape[2])).values.sum(2)
            penalties = torch.full_like(group_scores, -torch.inf)
            penalties.scatter_(1, group_scores.topk(spec.top_k_groups).indices, 0)
            ranking = (groups + penalties[:, :, None]).flatten(1)
        expert_ids = ranking.topk(spec.top_k).indices
        weights = scores.gather(1, expert_ids)
        if spec.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + spec.renormalize_eps)
        if self._expert_scales is not None:
            weights = weights * self._expert_scales[expert_ids]
        return weights * spec.routed_scale, expert_ids
