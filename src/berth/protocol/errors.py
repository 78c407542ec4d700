"""Errors that are reported to a client, with an HTTP status."""

import contextlib
import errno
import re
from collections.abc import Iterator, Mapping

from pydantic_core import to_json

# ENOENT is here because `tempfile` raises it when it can write to none of its directories.
_FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOENT)


class ApiError(Exception):
    """A request was refused or failed. Each front end writes this in its own API's error shape.

    `param` names the request field at fault. `code` is a stable identifier that programs can
    match; the message is for people, and its wording may change.
    """

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        retry_after_seconds: int | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.details: dict[str, object] = {}  # further keys of the JSON object
        self.headers = {"Retry-After": str(retry_after_seconds)} if retry_after_seconds else {}

    def to_json(self) -> bytes:
        """Serialize the error in OpenAI's shape, which Berth's processes also use internally."""
        error_type = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            error_type = "rate_limit_error"
        error = {"message": str(self), "type": error_type, "param": self.param, "code": self.code}
        return to_json({"error": error | self.details})

    def rename_field(self, client_names: Mapping[str, str]) -> None:
        """Name the field at fault as the client spelled it."""
        if self.param and (name := client_names.get(self.param)):
            # The path inside the field goes too, since the client's field may have another shape.
            path = re.compile(rf"{re.escape(self.param)}(?:[.\[]\S*)?(?=: )")
            if match := path.match(str(self)):
                self.args = (name + str(self)[match.end() :],)
            self.param = name


class FieldError(ApiError):
    """One field of a request is invalid. The message is `param: problem`."""

    def __init__(
        self, param: str, problem: str, *, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(f"{param}: {problem}", param=param, status=status, code=code)


class ContextLengthError(ApiError):
    """A prompt does not fit in the model's context.

    Agents shorten their history when they recognize this error, and many do so by its wording. The
    message therefore begins as OpenAI's does, and other front ends write their own API's words.
    `prompt_tokens` is a lower bound if the prompt was too long to be worth counting.
    """

    CODE = "context_length_exceeded"

    def __init__(self, param: str, prompt_tokens: int, context_tokens: int) -> None:
        subject = param if param in ("messages", "input") else "prompt"
        fix = "--truncate-embeddings" if param == "input" else "a larger --context"
        message = (
            f"This model's maximum context length is {context_tokens} tokens. However, your "
            f"{subject} resulted in {prompt_tokens} tokens. Please reduce the length of the "
            f"{subject}, or serve the model with {fix}."
        )
        super().__init__(message, param=param, code=self.CODE)
        self.prompt_tokens, self.context_tokens = prompt_tokens, context_tokens
        self.details = {"n_prompt_tokens": prompt_tokens, "n_ctx": context_tokens}  # as llama.cpp's


@contextlib.contextmanager
def report_full_disk() -> Iterator[None]:
    """Turn a failure to write a temporary file, such as uploaded audio, into a 507."""
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL_DISK_ERRNOS:
            raise
        message = "The server cannot write temporary files. Free disk space, or set its TMPDIR."
        raise ApiError(message, status=507, code="disk_full") from error


def shorten(text: str, max_chars: int = 100) -> str:
    """Truncate text that came from a client, so that an error can quote it."""
    return text if len(text) <= max_chars else text[:max_chars] + "..."
