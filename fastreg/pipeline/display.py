"""What the commands print."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

SAMPLE_NOTICE = (
    "This is the bundled sample of Fashion-MNIST (Zalando, MIT). Pass --data fashion-mnist for the full set."
)


def scale_notice(scale: float) -> str:
    return "Pixel values are used as they are." if scale == 1 else f"Pixel values are divided by {1 / scale:g}."


def open_console(quiet: bool = False) -> Console:
    """A console that prints paths as they are, with no markup, emoji codes or wrapping."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)


def progress_bar(console: Console) -> Progress:
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    return Progress(*columns, console=console, refresh_per_second=2)
