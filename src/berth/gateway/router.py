"""Sends each request to the least loaded replica of its model."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from berth.api.app import find_model
from berth.api.backend import Reply, ServedModel
from berth.api.errors import ApiError
from berth.api.requests import GenerationRequest
from berth.fleet.replica import Replica


class Router:
    def __init__(self) -> None:
        self._upstreams: dict[ServedModel, list[Replica]] = {}

    def add(self, model: ServedModel, replicas: list[Replica]) -> None:
        self._upstreams[model] = replicas

    def clear(self) -> None:
        self._upstreams.clear()

    def health(self) -> dict[str, Any]:
        self.models()
        return {}

    def models(self) -> list[ServedModel]:
        if not self._upstreams:
            raise ApiError(
                "No model is ready yet; try again shortly.", status=503, code="not_ready"
            )
        return list(self._upstreams)

    def generate(self, request: GenerationRequest) -> AbstractAsyncContextManager[Reply]:
        model = find_model(self.models(), request.model)
        replica = min(self._upstreams[model], key=lambda replica: replica.in_flight)
        return replica.generate(request.model_copy(update={"model": model.name}))
