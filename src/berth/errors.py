"""Expected failures, which the commands report in a few lines with no traceback."""


class BerthError(Exception):
    """A failure while running. The message names the object, the problem and, if known, the fix.

    `code` is a stable identifier such as `model_not_found`, or None. Programs and tests should
    compare it, since the wording of a message may change.
    """

    exit_status = 1
    code: str | None = None

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code or self.code


class InputError(BerthError):
    """Bad input, or a model that cannot be placed on the hardware."""

    exit_status = 2
