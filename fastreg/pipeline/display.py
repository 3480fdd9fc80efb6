"""What the commands print."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from fastreg.pipeline.data import Dataset
from fastreg.pipeline.data.listing import some
from fastreg.pipeline.errors import printable


def describe_data(console: Console, source: str, dataset: Dataset) -> None:
    if source == "sample":
        console.print(
            "This is the bundled sample of Fashion-MNIST (Zalando, MIT). Pass --data fashion-mnist for the full set."
        )
    if dataset.names != [str(number) for number in range(dataset.classes)]:
        console.print(printable(f"{dataset.classes:,} classes: {some(dataset.names)}"))
    for note in dataset.notes:
        console.print(printable(note))
    scale, black = dataset.levels[0]
    if black:
        console.print(f"Pixel values from {black:g} to {black + 1 / scale:g} are stretched from 0 to 1.")
    else:
        console.print(f"Pixel values are {'used as they are' if scale == 1 else f'divided by {1 / scale:g}'}.")


def open_console(quiet: bool = False) -> Console:
    """A console that prints paths as they are, with no markup, emoji codes or wrapping."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)


def progress_bar(console: Console) -> Progress:
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    return Progress(*columns, console=console, refresh_per_second=2)


def track_reading(console: Console, images: Iterable, count: int) -> Iterator:
    with progress_bar(console) as progress:
        yield from progress.track(images, count, description="reading images")
