"""The one error that the pipeline expects."""


class PipelineError(Exception):
    """A fault in the user's data, settings or run. The command line prints it as one line, without a traceback."""
