"""Takes each request to a replica of its model, and to another if that one is lost."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from berth.api.app import find_model
from berth.api.backend import AnyRequest, Reply, ServedModel
from berth.api.embeddings import EmbeddingRequest
from berth.api.errors import ApiError, invalid
from berth.api.guards import caller
from berth.api.requests import GenerationRequest
from berth.api.speech import SpeechRequest
from berth.audio.recording import Recording
from berth.checkpoints.shape import Task
from berth.engines.dialects.dialect import Translation
from berth.fleet.upstream import EngineLost
from berth.gateway.affinity import prefix_keys
from berth.gateway.metrics import Metrics
from berth.gateway.model import Lodging, Model
from berth.gateway.rotation import Member, Rotation, Ticket
from berth.settings.lemonade import other_spelling
from berth.settings.runtime import Service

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
    asked: Translation
    ticket: Ticket


class Router:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.entries: list[Model] = []
        self.metrics = Metrics(lambda: [model.rotation for model in self.entries])
        self.lodging = Lodging()
        self.draining = False
        self.idle = asyncio.Event()
        self.idle.set()
        self._active = 0

    def health(self) -> dict[str, Any]:
        self.models()
        return {}

    def models(self) -> list[ServedModel]:
        """Not until every model has been up or has failed, so that a script may wait on it."""
        self._check_open()
        for model in self.entries:
            if not (model.on_call or model.rotation.has_been_ready or model.has_failed):
                raise model.rotation.unavailable()
        if not any(model.is_available for model in self.entries):
            raise self.entries[0].rotation.unavailable()
        living = [model for model in self.entries if not model.has_failed]
        return [ServedModel(name, model.plan.context) for model in living for name in model.names]

    def _check_open(self) -> None:
        if self.draining:
            raise ApiError("The server is stopping.", status=503, code="draining")
        if not self.entries:
            message = "No model is ready yet; try again shortly."
            raise ApiError(message, status=503, code="not_ready", retry_seconds=5)

    def find(self, asked: str | None, task: Task | None = None) -> tuple[Model, str]:
        """With its name as it is served. With no name, the first of the kind."""
        self._check_open()
        in_order = sorted(self.entries, key=lambda model: task not in (None, model.task))
        by_name = {name: model for model in in_order for name in model.names}
        if asked and asked not in by_name and other_spelling(asked) in by_name:
            asked = other_spelling(asked)
        served = [ServedModel(name, model.plan.context) for name, model in by_name.items()]
        name = find_model(served, asked).name
        model = by_name[name]
        # Another engine may be able to pool a language model's states, and knows if it is not.
        may_pool = (task, model.task) == ("embedding", "text") and model.plan.engine != "builtin"
        if task and task != model.task and not may_pool:
            raise invalid("model", f"{name!r} {_DOES[model.task]}, and {_LACKS[task]}.")
        return model, name

    def generate(self, request: GenerationRequest) -> AbstractAsyncContextManager[Reply]:
        found, name = self.find(request.model, "text")
        if len(self._service.api_key) > 1 and (number := caller.get()) is not None:
            request = request.for_tenant(number)

        def prepare(model: Model) -> _Errand:
            full = request.with_defaults(name, model.served.sampling)
            self._service.check_work(full, model.plan.context)
            asked = model.dialect.translate(full)
            return _Errand(full, asked, Ticket(prefix_keys(full), full.sequences))

        return self._counted(found, prepare)

    def embed(self, request: EmbeddingRequest) -> AbstractAsyncContextManager[Reply]:
        found, name = self.find(request.model, "embedding")
        full = request.model_copy(update={"model": name})
        ticket = Ticket([], len(full.input))
        return self._counted(
            found, lambda model: _Errand(full, model.dialect.translate_embedding(full), ticket)
        )

    def transcribe(
        self, request: SpeechRequest, audio: Recording
    ) -> AbstractAsyncContextManager[Reply]:
        model, name = self.find(request.model, "speech")
        full = request.with_defaults(name, model.served.sampling)
        errand = _Errand(full, Translation(full.model_dump(), audio=audio), Ticket([], full.beams))
        return self._counted(model, lambda _: errand)

    @contextlib.asynccontextmanager
    async def _counted(
        self, model: Model, prepare: Callable[[Model], _Errand]
    ) -> AsyncIterator[Reply]:
        started, status = time.monotonic(), _CLIENT_LEFT
        self._active += 1
        self.idle.clear()
        try:
            errand = prepare(model)  # what it refuses loads nothing
            async with self.lodging.hold(model) as loaded:
                if loaded.plan.engine != model.plan.engine:
                    errand = prepare(loaded)
                async with self._answer(loaded.rotation, *errand) as reply:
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
        rotation: Rotation,
        request: AnyRequest,
        asked: Translation,
        ticket: Ticket,
    ) -> AsyncIterator[Reply]:
        arrived = time.monotonic()
        for is_last in (False, True):
            async with contextlib.AsyncExitStack() as stack:
                member, client = await stack.enter_async_context(rotation.slot(ticket))
                queued_seconds = time.monotonic() - arrived
                ticket = Ticket(ticket.keys, ticket.sequences, failed_on=client)
                try:
                    reply = await stack.enter_async_context(client.generate(request, asked))
                except EngineLost:
                    _doubt(member, rotation)
                    if is_last:
                        raise
                    if not rotation.has_other_than(client):  # lets its death be noticed
                        await client.closed_within(_DOUBT_SECONDS)
                    continue
                if reply.status >= 500 and not is_last and rotation.has_other_than(client):
                    continue
                if isinstance(reply.body, bytes):  # counted before the client can ask
                    member.served += reply.status < 400
                yield replace(reply, queued_seconds=queued_seconds)
                member.served += not isinstance(reply.body, bytes)
                return


def _doubt(member: Member, rotation: Rotation) -> None:
    def forget() -> None:
        member.lost = None
        rotation.dispatch()

    if member.lost is None:
        member.lost = member.replica.client
        asyncio.get_running_loop().call_later(_DOUBT_SECONDS, forget)
