"""The errors that the pipeline expects, and how their text is printed."""

import sys
import unicodedata


class PipelineError(Exception):
    """A fault in the user's data, settings or run. The command line prints it as one line, without a traceback."""


class WrongUnits(PipelineError, TypeError):
    """Images whose values a model cannot relate to those of its training data."""


def first_line(error: Exception) -> str:
    """Of the error's message. Some, such as an unpickler's EOFError, have none."""
    return str(error).partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """With escapes for tabs, line breaks, a terminal's control codes, and what the terminal's encoding lacks."""
    escaped = (ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Zl", "Zp") else char for char in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return "".join(escaped).encode(encoding, "backslashreplace").decode(encoding)
