"""Routes Berth's log inside a Ray Serve actor."""

import logging
from collections import deque

_MAX_UNREAD_RECORDS = 1000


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
