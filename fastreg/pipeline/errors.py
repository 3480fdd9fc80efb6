"""The one error that the pipeline expects."""


class PipelineError(Exception):
    """A fault in the user's data, settings or run. The command line prints it as one line, without a traceback."""


def first_line(error: Exception) -> str:
    """Of the error's message. Some, such as an unpickler's EOFError, have none."""
    return str(error).partition("\n")[0] or type(error).__name__
