"""Times rival steps in turns, so that a change in the machine's speed affects them all alike."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.torch_internals import is_view_of_parameter

Run = Callable[[], Any]

_SAMPLE_SECONDS = 1e-3  # long enough to hide the clock and the wait for a GPU
_TURN_SECONDS, _TURN_SAMPLES = 2e-2, 5  # a turn ends once it has this many seconds and samples
_TURN_LIMIT = 0.2  # or after this many seconds in any case
_FEWEST_ROUNDS = 3
ROUNDS_FOR_INTERVAL = 6  # the range of six samples contains the true median with probability 97%
_TIE = 1.02  # the placement of tensors in memory alone can change a whole run's time by this factor


def finish(device: torch.device) -> None:
    """Wait for the device's queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _sample(run: Run, calls: int, device: torch.device) -> float:
    finish(device)
    start = perf_counter()
    for _ in range(calls):
        run()
    finish(device)
    return (perf_counter() - start) / calls


def _turn(run: Run, device: torch.device, limit: float, slow: float) -> list[float]:
    # The first call is a warm-up: the previous turn has evicted the caches, and a virtual machine may have taken back
    # the free pages.
    if (first := _sample(run, 1, device)) >= slow:
        return [first]
    samples: list[float] = []
    start, calls = perf_counter(), 1
    while True:
        samples.append(_sample(run, calls, device))
        spent, calls = perf_counter() - start, 1 + int(_SAMPLE_SECONDS / samples[-1])
        if spent >= limit or (spent >= _TURN_SECONDS and len(samples) >= _TURN_SAMPLES):
            return samples


def rounds(
    runs: Mapping[str, Run], device: torch.device, seconds: float, fewest: int, slow: float = math.inf
) -> Iterator[dict[str, list[float]]]:
    """Yields, for each round, every run's samples of seconds per call. A call that takes `slow` seconds or more is
    sampled once, without a warm-up.
    """
    order, deadline = list(runs), perf_counter() + seconds
    for done in itertools.count():
        if done >= fewest and perf_counter() >= deadline:
            return
        yield {name: _turn(runs[name], device, min(seconds, _TURN_LIMIT), slow) for name in order}
        order.append(order.pop(0))


def time_interleaved(runs: Mapping[str, Run], device: torch.device, seconds: float = 0.5) -> dict[str, float]:
    """Each run's median seconds per call, over `seconds` in all and at least three rounds."""
    turns = list(rounds(runs, device, seconds, _FEWEST_ROUNDS))
    return {name: statistics.median(sample for turn in turns for sample in turn[name]) for name in runs}


class Speedup(NamedTuple):
    """A ratio of median times, with a 95% interval."""

    ratio: float
    low: float
    high: float

    @classmethod
    def of(cls, old: Sequence[float], new: Sequence[float]) -> "Speedup":
        """From the times in each round. The interval is the sign test's, which assumes nothing of their distribution.

        Each round's ratio lies below the true median with probability 1/2, so the number that do is binomial.
        """
        ratios = sorted(a / b for a, b in zip(old, new, strict=True))
        n, ratio = len(ratios), statistics.median(old) / statistics.median(new)
        tails = itertools.accumulate(math.comb(n, below) / 2**n for below in range(n))
        outside = max(next(count for count, tail in enumerate(tails) if tail > 0.025) - 1, 0)
        return cls(ratio, min(ratios[outside], ratio), max(ratios[-1 - outside], ratio))

    @property
    def outcome(self) -> str:
        return "faster" if self.low > _TIE else "slower" if self.high < 1 / _TIE else "a tie"

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f} to {self.high:.2f}): {self.outcome}"


def saved_bytes(run: Run) -> int:
    """Call the run once and count the bytes that it saves for backward: each storage once, parameters aside."""
    storages: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice

    def pack(tensor: Tensor) -> Tensor:
        if not (isinstance(tensor, torch.nn.Parameter) or is_view_of_parameter(tensor)):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())
