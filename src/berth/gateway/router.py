"""Takes each request to a replica of its model, and to another if that one is lost."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from berth.audio.recording import Recording
from berth.checkpoints.shape import Task
from berth.config.importers.lemonade import toggle_user_prefix
from berth.config.settings import ServerConfig
from berth.controller.engine_client import EngineUnavailable
from berth.controller.manager import ManagedModel, ModelManager
from berth.controller.pool import PendingRequest, ReplicaPool, ReplicaStats
from berth.engines.base.translate import TranslatedRequest
from berth.gateway.affinity import hash_prefixes
from berth.gateway.metrics import Metrics
from berth.http.access import caller
from berth.http.app import find_model
from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.reply import AnyRequest, ModelCard, Reply
from berth.protocol.requests import GenerationRequest
from berth.protocol.speech import SpeechRequest

# A replica that drops a request has most likely died, which its keeper takes a moment to tell.
_DOUBT_SECONDS = 4
_CLIENT_LEFT = 499


_DOES = {
    "text": "writes text",
    "speech": "transcribes audio",
    "embedding": "gives embeddings",
}
_LACKS = {
    "text": "takes no prompt alone",
    "speech": "does not hear",
    "embedding": "gives no embeddings",
}


class _Errand(NamedTuple):
    request: AnyRequest
    asked: TranslatedRequest
    ticket: PendingRequest


class Router:
    def __init__(self, service: ServerConfig) -> None:
        self._service = service
        self.entries: list[ManagedModel] = []
        self.metrics = Metrics(lambda: [model.pool for model in self.entries])
        self.lodging = ModelManager()
        self.draining = False
        self.idle = asyncio.Event()
        self.idle.set()
        self._active = 0

    def health(self) -> dict[str, Any]:
        self.models()
        return {}

    def models(self) -> list[ModelCard]:
        """Not until every model has been up or has failed, so that a script may wait on it."""
        self._check_open()
        for model in self.entries:
            if not (model.load_on_demand or model.pool.has_been_ready or model.has_failed):
                raise model.pool.unavailable_error()
        if not any(model.is_available for model in self.entries):
            raise self.entries[0].pool.unavailable_error()
        living = [model for model in self.entries if not model.has_failed]
        return [ModelCard(name, model.plan.context) for model in living for name in model.names]

    def _check_open(self) -> None:
        if self.draining:
            raise ApiError("The server is stopping.", status=503, code="draining")
        if not self.entries:
            message = "No model is ready yet; try again shortly."
            raise ApiError(message, status=503, code="not_ready", retry_after_seconds=5)

    def find(self, asked: str | None, task: Task | None = None) -> tuple[ManagedModel, str]:
        """With its name as it is served. With no name, the first of the kind."""
        self._check_open()
        in_order = sorted(self.entries, key=lambda model: task not in (None, model.task))
        by_name = {name: model for model in in_order for name in model.names}
        if asked and asked not in by_name and toggle_user_prefix(asked) in by_name:
            asked = toggle_user_prefix(asked)
        served = [ModelCard(name, model.plan.context) for name, model in by_name.items()]
        name = find_model(served, asked).name
        model = by_name[name]
        # Another engine may be able to pool a language model's states, and knows if it is not.
        may_pool = (task, model.task) == ("embedding", "text") and model.plan.engine != "builtin"
        if task and task != model.task and not may_pool:
            raise FieldError("model", f"{name!r} {_DOES[model.task]}, and {_LACKS[task]}.")
        return model, name

    def generate(self, request: GenerationRequest) -> AbstractAsyncContextManager[Reply]:
        found, name = self.find(request.model, "text")
        if len(self._service.api_key) > 1 and (number := caller.get()) is not None:
            request = request.with_api_key_salt(number)

        def prepare(model: ManagedModel) -> _Errand:
            full = request.with_defaults(name, model.config.sampling)
            self._service.check_token_budget(full, model.plan.context)
            asked = model.translator.translate(full)
            return _Errand(full, asked, PendingRequest(hash_prefixes(full), full.num_sequences))

        return self._counted(found, prepare)

    def embed(self, request: EmbeddingRequest) -> AbstractAsyncContextManager[Reply]:
        found, name = self.find(request.model, "embedding")
        full = request.model_copy(update={"model": name})
        ticket = PendingRequest([], len(full.input))
        return self._counted(
            found, lambda model: _Errand(full, model.translator.translate_embedding(full), ticket)
        )

    def transcribe(
        self, request: SpeechRequest, audio: Recording
    ) -> AbstractAsyncContextManager[Reply]:
        model, name = self.find(request.model, "speech")
        full = request.with_defaults(name, model.config.sampling)
        errand = _Errand(
            full,
            TranslatedRequest(full.model_dump(), audio=audio),
            PendingRequest([], full.beam_width),
        )
        return self._counted(model, lambda _: errand)

    @contextlib.asynccontextmanager
    async def _counted(
        self, model: ManagedModel, prepare: Callable[[ManagedModel], _Errand]
    ) -> AsyncIterator[Reply]:
        started, status = time.monotonic(), _CLIENT_LEFT
        self._active += 1
        self.idle.clear()
        try:
            errand = prepare(model)  # what it refuses loads nothing
            async with self.lodging.hold(model) as loaded:
                if loaded.plan.engine != model.plan.engine:
                    errand = prepare(loaded)
                async with self._answer(loaded.pool, *errand) as reply:
                    body = self.metrics.watch(model.plan.name, reply.body, started)
                    yield replace(reply, body=body)
                    status = reply.status
        except ApiError as error:
            status = error.status
            raise
        finally:
            self.metrics.count(model.plan.name, status, started)
            self._active -= 1
            if not self._active:
                self.idle.set()

    @contextlib.asynccontextmanager
    async def _answer(
        self,
        rotation: ReplicaPool,
        request: AnyRequest,
        asked: TranslatedRequest,
        ticket: PendingRequest,
    ) -> AsyncIterator[Reply]:
        arrived = time.monotonic()
        for is_last in (False, True):
            async with contextlib.AsyncExitStack() as stack:
                member, client = await stack.enter_async_context(rotation.acquire(ticket))
                queued_seconds = time.monotonic() - arrived
                ticket = PendingRequest(ticket.prefix_keys, ticket.sequences, failed_on=client)
                try:
                    reply = await stack.enter_async_context(client.generate(request, asked))
                except EngineUnavailable:
                    _doubt(member, rotation)
                    if is_last:
                        raise
                    if not rotation.has_other_replica(client):  # lets its death be noticed
                        await client.wait_closed(_DOUBT_SECONDS)
                    continue
                if reply.status >= 500 and not is_last and rotation.has_other_replica(client):
                    continue
                if isinstance(reply.body, bytes):  # counted before the client can ask
                    member.served += reply.status < 400
                yield replace(reply, queued_seconds=queued_seconds)
                member.served += not isinstance(reply.body, bytes)
                return


def _doubt(member: ReplicaStats, rotation: ReplicaPool) -> None:
    def forget() -> None:
        member.suspect = None
        rotation.dispatch()

    if member.suspect is None:
        member.suspect = member.replica.client
        asyncio.get_running_loop().call_later(_DOUBT_SECONDS, forget)
