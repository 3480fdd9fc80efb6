"""Times rival steps in turns, so that a change in the machine's speed affects them all alike."""

import statistics
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from fastreg.torch_internals import is_view_of_parameter

Run = Callable[[], Any]

_SAMPLE_SECONDS = 1e-3  # long enough to hide the clock and the wait for a GPU
_TURN_SECONDS, _TURN_SAMPLES = 2e-2, 5  # a turn lasts for both of these,
_TURN_LIMIT = 0.2  # or else for this many seconds
_FEWEST_ROUNDS = 3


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


def _turn(run: Run, device: torch.device, limit: float) -> list[float]:
    # Untimed: the last turn has emptied the caches, and a virtual machine may have taken back the free pages.
    run()
    samples: list[float] = []
    start, calls = perf_counter(), 1
    while True:
        samples.append(_sample(run, calls, device))
        spent, calls = perf_counter() - start, 1 + int(_SAMPLE_SECONDS / samples[-1])
        if spent >= limit or (spent >= _TURN_SECONDS and len(samples) >= _TURN_SAMPLES):
            return samples


def time_interleaved(runs: Mapping[str, Run], device: torch.device, seconds: float = 0.5) -> dict[str, float]:
    """Each run's median seconds per call, over `seconds` in all and at least three rounds."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    order = list(runs)
    deadline, rounds = perf_counter() + seconds, 0
    while rounds < _FEWEST_ROUNDS or perf_counter() < deadline:
        for name in order:
            samples[name] += _turn(runs[name], device, min(seconds, _TURN_LIMIT))
        order.append(order.pop(0))
        rounds += 1
    return {name: statistics.median(taken) for name, taken in samples.items()}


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
