"""The former name of `compute_model_sizes`, until its users have moved."""

from berth.models.tracing import compute_model_sizes

profile_model = compute_model_sizes
