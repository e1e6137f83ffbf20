"""The base class of errors that the user can correct."""

import traceback


class UserError(Exception):
    """Invalid input or configuration. The launchers print it without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message  # Gin appends its call stack to `str(error)`.


def describe_exception(error: BaseException) -> str:
    """Returns the exception's type, its message if any, and the file and line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    summary = ": ".join(filter(None, [type(error).__name__, str(error).strip()]))
    return f"{summary} ({frame.filename}, line {frame.lineno})"
