"""Errors that are reported to a client, with an HTTP status."""

import contextlib
import errno
from collections.abc import Iterator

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
        self.headers = {"Retry-After": str(retry_after_seconds)} if retry_after_seconds else {}

    def to_json(self) -> bytes:
        """Serialize the error in OpenAI's shape, which Berth's processes also use internally."""
        error_type = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            error_type = "rate_limit_error"
        error = {"message": str(self), "type": error_type, "param": self.param, "code": self.code}
        return to_json({"error": error})


class FieldError(ApiError):
    """One field of a request is invalid. The message is `param: problem`."""

    def __init__(
        self, param: str, problem: str, *, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(f"{param}: {problem}", param=param, status=status, code=code)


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
