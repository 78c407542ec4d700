"""Gets errors and log records from Berth's actors to the driver.

Ray Serve reports an actor's failure only as the text of a traceback.
"""

import logging
import re
from collections import deque

from berth.errors import BerthError, InputError

_ENCODED_ERROR = re.compile(r"\[berth ([12])\] (.*?) \[end\]", re.DOTALL)
_MAX_TRACEBACK_LINES = 12
_MAX_UNREAD_RECORDS = 1000


def encode_error(error: BerthError, location: str) -> RuntimeError:
    """Wrap an error's message and exit status in markers that `decode_error` can find."""
    return RuntimeError(f"[berth {error.exit_status}] {location}: {error} [end]")


def decode_error(status_message: str) -> BerthError:
    """Recover an error from a deployment's status. Without markers, keep the traceback's end."""
    if found := _ENCODED_ERROR.findall(status_message):
        exit_status, message = found[-1]
        return (InputError if int(exit_status) == InputError.exit_status else BerthError)(message)
    lines = status_message.strip().splitlines()
    del lines[1:-_MAX_TRACEBACK_LINES]
    return BerthError("\n".join(["Ray could not start the deployment:", *lines]))


class ServeLogHandler(logging.Handler):
    """Copies records to the actor's own log file, and keeps the latest for the driver to fetch.

    Creating one attaches it to the `berth` logger.
    """

    def __init__(self) -> None:
        super().__init__()
        self._unread: deque[tuple[int, str]] = deque(maxlen=_MAX_UNREAD_RECORDS)
        logger = logging.getLogger("berth")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        logging.getLogger("ray.serve").log(record.levelno, message)
        self._unread.append((record.levelno, message))

    def take_unread(self) -> list[tuple[int, str]]:
        """Return the level and message of each record since the last call."""
        return [self._unread.popleft() for _ in range(len(self._unread))]
