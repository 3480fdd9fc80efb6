"""The errors that the pipeline expects, and how their text is printed."""

import sys
import unicodedata


class PipelineError(Exception):
    """A fault in the user's data, settings or run. The command line prints it as one line, without a traceback."""


class WrongUnits(PipelineError, TypeError):
    """Images whose values a model cannot relate to those of its training data."""


def first_line(error: Exception) -> str:
    """The first line of the error's message, or its class's name if it has none, like an unpickler's EOFError."""
    return str(error).partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """The text with escapes for tabs, line breaks, control codes, and characters that stdout cannot encode."""
    escaped = (ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Zl", "Zp") else char for char in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return "".join(escaped).encode(encoding, "backslashreplace").decode(encoding)
