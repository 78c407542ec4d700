"""Errors in OpenAI's shape."""

import contextlib
import errno
from collections.abc import Iterator

from pydantic_core import to_json


class ApiError(Exception):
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
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return to_json({"error": error})

    def plain_body(self) -> bytes:
        """In KServe's shape."""
        return to_json({"error": str(self)})


def FieldError(param: str, problem: str, *, code: str | None = None) -> ApiError:
    return ApiError(f"{param}: {problem}", param=param, code=code)


@contextlib.contextmanager
def report_full_disk() -> Iterator[None]:
    """Audio waits in temporary files."""
    try:
        yield
    except OSError as error:
        # Where no folder takes a file, tempfile says that it found none.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOENT):
            raise
        message = "The server has no room for temporary files. Free some, or set its TMPDIR."
        raise ApiError(message, status=507, code="disk_full") from error


def shorten(text: str) -> str:
    """Enough of a client's text to recognise it by."""
    return text if len(text) <= 100 else text[:100] + "..."
