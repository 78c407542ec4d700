"""The protocol's calls, apart from their transport."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
from pydantic_core import from_json

from berth.audio.recording import Recording
from berth.controller.manager import ManagedModel
from berth.gateway.frontends.kserve import speech, text
from berth.gateway.frontends.kserve.statistics import Statistics
from berth.gateway.frontends.kserve.tensors import InferenceRequest, Tensor
from berth.gateway.router import Router
from berth.protocol.errors import ApiError, FieldError, report_full_disk, shorten
from berth.protocol.limits import RequestLimits
from berth.protocol.reply import Reply
from berth.protocol.speech import SpeechRequest
from berth.protocol.sse import EVENT_END
from berth.protocol.transcripts import Transcript

VERSION = "1"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "statistics", "parameters", "generate"]
# These steer Triton's own scheduler or transport.
_TRITONS_PARAMETERS = ("priority", "timeout", "binary_data_output", "sequence_", "triton_")

Json = dict[str, Any]


class KServeService:
    def __init__(self, router: Router, limits: RequestLimits) -> None:
        self._limits = limits
        self._router = router
        self._statistics: dict[str, Statistics] = defaultdict(Statistics)

    def is_ready(self, name: str | None = None, model_version: str = "") -> bool:
        try:
            return (
                self._model(name, model_version).is_available
                if name
                else bool(self._router.models())
            )
        except ApiError:
            return False

    def server_metadata(self) -> Json:
        return {"name": "berth", "version": version("berth"), "extensions": _EXTENSIONS}

    def model_metadata(self, name: str, model_version: str) -> Json:
        tensors = speech if self._model(name, model_version).is_speech else text

        def described(table: Mapping[str, tuple[str, int]]) -> list[Json]:
            return [
                {"name": n, "datatype": kind, "shape": [-1, size]}
                for n, (kind, size) in table.items()
            ]

        about = {"name": name, "versions": [VERSION], "platform": "berth"}
        return about | {"inputs": described(tensors.INPUTS), "outputs": described(tensors.OUTPUTS)}

    def model_config(self, name: str, model_version: str) -> Json:
        def configured(tensor: Json) -> Json:
            kind = tensor["datatype"].replace("BYTES", "STRING")
            return {
                "name": tensor["name"],
                "data_type": f"TYPE_{kind}",
                "dims": tensor["shape"][1:],
            }

        metadata = self.model_metadata(name, model_version)
        inputs = [
            configured(t) | {"optional": index > 0} for index, t in enumerate(metadata["inputs"])
        ]
        rows = speech.MOST_ROWS if self._model(name, model_version).is_speech else 1
        about = {"name": name, "platform": "berth", "backend": "berth", "max_batch_size": rows}
        return about | {"input": inputs, "output": list(map(configured, metadata["outputs"]))}

    def repository_index(self, only_ready: bool) -> list[Json]:
        states = {n: self.is_ready(n) for model in self._router.entries for n in model.names}
        return [
            {"name": name, "version": VERSION, "state": "READY" if ready else "UNAVAILABLE"}
            for name, ready in states.items()
            if ready or not only_ready
        ]

    def statistics(self, name: str, model_version: str) -> Json:
        """With no name, every model's."""
        models = [self._model(name, model_version)] if name else self._router.entries
        return {
            "model_stats": [
                {
                    "name": name or m.plan.name,
                    "version": VERSION,
                    **self._statistics[m.plan.name].report(),
                }
                for m in models
            ]
        }

    async def infer(
        self, inference: InferenceRequest, *, may_stream: bool
    ) -> AsyncGenerator[list[Tensor], None]:
        """One answer; or for a language model that is asked to stream, one for each piece."""
        model = self._model(inference.model, inference.version)
        known = (speech if model.is_speech else text).OUTPUTS
        if unknown := [name for name in inference.outputs if name not in known]:
            raise FieldError(
                shorten(unknown[0]),
                f"is not an output of this model, which has {', '.join(known)}.",
            )
        own = {
            k: v for k, v in inference.parameters.items() if not k.startswith(_TRITONS_PARAMETERS)
        }
        inference = InferenceRequest(
            inference.model, inference.version, inference.inputs, own, inference.outputs
        )
        if model.is_speech:
            yield [await self._transcribe(model, inference)]
            return
        fields = text.fields_of(inference)
        stream = bool(fields.pop("stream", False)) and may_stream
        async with self.generate(
            inference.model, inference.version, fields, stream=stream
        ) as pieces:
            async for outputs in pieces:
                yield [
                    Tensor(
                        name,
                        known[name][0],
                        np.array(values, object if name == "text_output" else "f4"),
                    )
                    for name, values in outputs.items()
                    if name in inference.outputs or not inference.outputs
                ]

    @contextlib.asynccontextmanager
    async def generate(
        self, name: str, model_version: str, fields: Mapping[str, Any], *, stream: bool
    ) -> AsyncIterator[AsyncIterator[dict[str, list[Any]]]]:
        model = self._model(name, model_version)
        with self._timed(model) as timer:
            request = text.completion_request(
                name, fields, stream=stream, with_scores=model.plan.engine == "builtin"
            )
            self._limits.check_list_lengths({"stop": request.stop})
            timer.end_phase("compute_input")
            async with self._router.generate(request) as reply:
                if isinstance(reply.body, bytes):
                    _whole(reply)
                yield (text.outputs_of(answer, request.n) async for answer in _answers(reply))
            timer.end_phase("compute_infer", reply.queued_seconds)

    async def _transcribe(self, model: ManagedModel, inference: InferenceRequest) -> Tensor:
        async def hear(request: SpeechRequest, recording: Recording) -> Reply:
            async with self._router.transcribe(request, recording) as reply:
                _whole(reply)
            return reply

        with self._timed(model) as timer:
            with report_full_disk():
                most_seconds = self._limits.max_audio_seconds
                rows = await asyncio.to_thread(speech.speech_rows, inference, most_seconds)
            timer.rows = len(rows)
            timer.end_phase("compute_input")
            tasks = [asyncio.ensure_future(hear(*row)) for row in rows]
            try:
                replies = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
            timer.end_phase("compute_infer", min(reply.queued_seconds for reply in replies))
            texts = [Transcript.model_validate_json(_whole(reply)).text for reply in replies]
            return Tensor.of_strings("TRANSCRIPTS", texts)

    def _model(self, name: str | None, model_version: str) -> ManagedModel:
        model = self._router.find(name or "")[0]
        if model_version not in ("", VERSION):
            raise ApiError(f"Every model here has only version {VERSION}.", status=404)
        return model

    @contextlib.contextmanager
    def _timed(self, model: ManagedModel) -> "Iterator[_Timer]":
        timer, statistics = _Timer(), self._statistics[model.plan.name]
        try:
            yield timer
        except ApiError:
            timer.end_phase("fail")
            statistics.failed(sum(timer.phases_ns.values()))
            raise
        timer.end_phase("compute_output")
        statistics.succeeded(timer.rows, timer.phases_ns)


class _Timer:
    def __init__(self) -> None:
        self.rows = 1
        self.phases_ns = {"queue": 0}
        self._since = time.perf_counter_ns()

    def end_phase(self, phase: str, queued_seconds: float = 0) -> None:
        now, queued_ns = time.perf_counter_ns(), int(queued_seconds * 1e9)
        self.phases_ns["queue"] += queued_ns
        self.phases_ns[phase], self._since = now - self._since - queued_ns, now


def _whole(reply: Reply) -> bytes:
    """Raises an engine's refusal."""
    assert isinstance(reply.body, bytes)
    if reply.status >= 400:
        raise ApiError(str(from_json(reply.body)["error"].get("message")), status=reply.status)
    return reply.body


async def _answers(reply: Reply) -> AsyncIterator[Json]:
    if isinstance(reply.body, bytes):
        yield from_json(reply.body)
        return
    async for events in reply.body:
        for data in (each.removeprefix(b"data:").strip() for each in events.split(EVENT_END)):
            if data.startswith(b"{"):
                if "error" in (answer := from_json(data)):
                    raise ApiError(str(answer["error"].get("message")), status=500)
                yield answer
