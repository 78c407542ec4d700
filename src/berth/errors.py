"""Failures that Berth expects, and reports in a few lines with no traceback."""


class BerthError(Exception):
    """Something failed while running. The message names the cause and, if there is one, the fix."""

    exit_status = 1


class InputError(BerthError):
    """Bad input, or a model that cannot be placed."""

    exit_status = 2
