"""The device, and the processes that torchrun started. A lone process is a group of one."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastreg.pipeline.errors import PipelineError, first_line

T = TypeVar("T")

# Process groups are never freed. After an error, a traceback may hold the last reference to one. Freeing it then
# waits for gloo's threads with the GIL held, while they wait for the GIL: a deadlock.
_KEPT: list[object] = []


@dataclass(frozen=True)
class Group:
    device: torch.device
    rank: int = 0
    size: int = 1

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process only. Every process gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (PipelineError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def mean(self, values: Tensor) -> Tensor:
        values = values / self.size
        if self.size > 1:
            dist.all_reduce(values)
        return values


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda, cuda:N... (default: a GPU if there is one)")


def find_device(name: str | None) -> torch.device:
    """The named device, or this process's GPU where there is one. It becomes the current device."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PipelineError(f"--device {name} cannot be used: {first_line(error)}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def join(device: torch.device) -> Iterator[Group]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Group(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _KEPT.append(dist.group.WORLD)
    try:
        yield Group(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
