"""Takes each request to a replica of its model, and to another if that one is lost."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from berth.api.app import find_model
from berth.api.backend import Reply, ServedModel
from berth.api.errors import ApiError, invalid
from berth.api.requests import CompletionRequest, GenerationRequest
from berth.api.speech import SpeechRequest
from berth.audio.recording import Recording
from berth.engines.adapter import Served
from berth.engines.dialects.dialect import Dialect, Translation
from berth.fleet.upstream import EngineLost
from berth.gateway.affinity import prefix_keys
from berth.gateway.metrics import Metrics
from berth.gateway.rotation import Member, Rotation, Ticket
from berth.planner.plan import ModelPlan
from berth.settings.lemonade import other_spelling

# A replica that drops a request has most likely died, which its keeper takes a moment to tell.
_DOUBT_SECONDS = 4
_CLIENT_LEFT = 499


@dataclass(frozen=True)
class Model:
    plan: ModelPlan
    served: Served
    rotation: Rotation
    dialect: Dialect

    @property
    def names(self) -> tuple[str, ...]:
        return self.served.names

    @property
    def is_speech(self) -> bool:
        return bool(self.served.source.shape.speech)


class _Errand(NamedTuple):
    request: GenerationRequest | SpeechRequest
    asked: Translation
    ticket: Ticket


class Router:
    def __init__(self) -> None:
        self.entries: list[Model] = []
        self.metrics = Metrics(lambda: [model.rotation for model in self.entries])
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
        rotations = [model.rotation for model in self.entries]
        for rotation in rotations:
            if not rotation.has_been_ready and not rotation.has_failed:
                raise rotation.unavailable()
        if not any(rotation.is_available for rotation in rotations):
            raise rotations[0].unavailable()
        living = [model for model in self.entries if not model.rotation.has_failed]
        return [ServedModel(name, model.plan.context) for model in living for name in model.names]

    def _check_open(self) -> None:
        if self.draining:
            raise ApiError("The server is stopping.", status=503, code="draining")
        if not self.entries:
            message = "No model is ready yet; try again shortly."
            raise ApiError(message, status=503, code="not_ready", retry_seconds=5)

    def find(self, asked: str | None, *, speech: bool | None = None) -> tuple[Model, str]:
        """With its name as it is served. With no name, the first of the kind."""
        self._check_open()
        in_order = sorted(self.entries, key=lambda model: speech not in (None, model.is_speech))
        by_name = {name: model for model in in_order for name in model.names}
        if asked and asked not in by_name and other_spelling(asked) in by_name:
            asked = other_spelling(asked)
        served = [ServedModel(name, model.plan.context) for name, model in by_name.items()]
        name = find_model(served, asked).name
        if speech not in (None, by_name[name].is_speech):
            does = (
                "writes text, and does not hear"
                if speech
                else "transcribes audio, and takes no prompt alone"
            )
            raise invalid("model", f"{name!r} {does}.")
        return by_name[name], name

    def generate(self, request: GenerationRequest) -> AbstractAsyncContextManager[Reply]:
        model, name = self.find(request.model, speech=False)

        def prepare() -> _Errand:
            full = request.with_defaults(name, model.served.sampling)
            asked = model.dialect.translate(full)
            prompts = len(full.prompt) if isinstance(full, CompletionRequest) else 1
            return _Errand(
                full, asked, Ticket(prefix_keys(full), prompts * max(full.width or 1, full.n))
            )

        return self._counted(model, prepare)

    def transcribe(
        self, request: SpeechRequest, audio: Recording
    ) -> AbstractAsyncContextManager[Reply]:
        model, name = self.find(request.model, speech=True)
        full = request.with_defaults(name, model.served.sampling)
        errand = _Errand(full, Translation(full.model_dump(), audio=audio), Ticket([], full.beams))
        return self._counted(model, lambda: errand)

    @contextlib.asynccontextmanager
    async def _counted(self, model: Model, prepare: Callable[[], _Errand]) -> AsyncIterator[Reply]:
        started, status = time.monotonic(), _CLIENT_LEFT
        self._active += 1
        self.idle.clear()
        try:
            async with self._answer(model.rotation, *prepare()) as reply:
                yield replace(reply, body=self.metrics.watch(model.plan.name, reply.body, started))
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
        request: GenerationRequest | SpeechRequest,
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
