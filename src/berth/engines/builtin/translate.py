"""Checks requests for the built-in engine, whose API is Berth's own."""

from berth.engines.base import RequestTranslator
from berth.protocol.requests import ChatRequest, GenerationRequest


class BuiltinTranslator(RequestTranslator):
    """Passes requests through, and refuses content other than text."""

    def validate(self, request: GenerationRequest) -> None:
        if isinstance(request, ChatRequest):
            request.check_text_only()
