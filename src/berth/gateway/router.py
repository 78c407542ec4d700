"""Sends each request to the upstream that serves its model."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from berth.api.app import find_model
from berth.api.backend import Reply, ServedModel, Upstream
from berth.api.errors import ApiError
from berth.api.requests import GenerationRequest


class Router:
    def __init__(self) -> None:
        self._upstreams: dict[ServedModel, Upstream] = {}

    def add(self, model: ServedModel, upstream: Upstream) -> None:
        self._upstreams[model] = upstream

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
        return self._upstreams[model].generate(request.model_copy(update={"model": model.name}))
