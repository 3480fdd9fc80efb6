"""Variants of one run on one data set: what `fastreg ablate` and `fastreg tune` give to the runner."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from fastreg.pipeline import allocator, data, display, processes, settings
from fastreg.pipeline.errors import PipelineError
from fastreg.pipeline.trainer import Diverged, Trainer
from fastreg.tools.tuning.runner import Choice, Run, Watch


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"the results' folder (default: a new runs/{command}-N)"
    )
    processes.add_device_flag(parser)


def fit(trainer: Trainer, watch: Watch) -> int:
    """Train to the end. Returns the epoch whose weights are kept."""
    while not trainer.finished:
        watch(trainer.run_epoch()["validation_loss"])
    return trainer.keep_best()


class Variants:
    """`common` has the settings that all variants share, and `measure` trains one."""

    def __init__(
        self, common: dict[str, Any], device: torch.device, console: Console, measure: Callable[[Trainer, Watch], Run]
    ) -> None:
        self.common = common | {"compile": "off"}  # each new model would compile again
        self.group, self.measure = processes.Group(device), measure
        self.plain = plain = settings.resolve(self.common, device)
        self.dataset = data.load(plain.data, plain.channels, plain.image_size, partial(display.track_reading, console))
        display.describe_data(console, plain.data, self.dataset)
        allocator.keep_freed_memory()

    def trainer(self, choice: Choice, seed: int) -> Trainer:
        chosen = settings.resolve(self.common | choice | {"seed": seed}, self.group.device)
        trainer = Trainer(chosen, self.dataset, self.group)
        if trainer.validation is None:
            raise PipelineError("no class has a training image to spare for validation")
        return trainer

    def train(self, choice: Choice, seed: int, watch: Watch) -> Run:
        try:
            return self.measure(self.trainer(choice, seed), watch)
        except Diverged as error:
            return Run(record={"error": str(error)})
