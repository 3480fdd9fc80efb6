"""Agreement, step time and memory against stock torch, on the user's own model."""

import contextlib
import functools
import math
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastreg.tools.agreement import Forward, Step, distances, judge
from fastreg.tools.comparison import LINES, Comparison, Way
from fastreg.tools.convert import convert
from fastreg.tools.explanation import mode_of
from fastreg.tools.sandbox import compile_apart, is_compiled, sandbox
from fastreg.tools.timing import ROUNDS_FOR_INTERVAL, Speedup, rounds, saved_bytes
from fastreg.tools.watchers import Watch, in_torch
from fastreg.torch_internals import tree_leaves
from fastreg.training.wrappers import unwrapped

_QUIET_SECONDS = 5  # between two lines of progress
_SLOW_STEP_SECONDS = 1  # a step this slow needs no warm-up
_ROUNDS_IF_UNCLEAR = 12  # with 12, the interval ignores the two most extreme rounds at each end, such as stalls


class _Progress:
    """Prints the next activity to stderr, if it is slow or nothing has been printed for a while."""

    def __init__(self) -> None:
        self.last = perf_counter()

    def __call__(self, activity: str, slow: bool = False) -> None:
        if slow or perf_counter() - self.last >= _QUIET_SECONDS:
            print(f"fastreg.compare: {activity}", file=sys.stderr, flush=True)
            self.last = perf_counter()


def _prepare(name: str, step: Step, progress: _Progress) -> tuple[Forward, dict[str, Any]]:
    """Run one way for the first time. Returns what to call, and the fields of `Way` that need no timing."""
    forward: Forward = step.model
    if name == "inductor":
        progress("compiling with Inductor", slow=True)
        forward = compile_apart(step.model, "inductor")
        with sandbox(step.model), in_torch():
            step.to_stock(step.model)
            step(forward)
        verdict = "It is torch's own compiler, with its own dropout masks, so its results are not checked."
        return forward, {"difference": {}, "calls": {}, "agrees": None, "verdict": verdict}
    if name == "backend":
        from fastreg.fusion.compile import compile_backend

        progress('compiling with backend="fastreg"', slow=True)
        forward = compile_apart(step.model, compile_backend)
    progress(f"running {name}")
    calls = Counter[str]()
    with Watch(lambda seen: calls.update([seen.backend])).on():
        ours = step.on_fastreg(forward)
    progress(f"checking {name} against torch")
    stock = step.on_torch(forward)
    agrees, verdict = judge(step, forward, ours, stock)
    return forward, {"difference": distances(ours, stock), "calls": dict(calls), "agrees": agrees, "verdict": verdict}


def _all_clear(times: dict[str, list[float]]) -> bool:
    """Whether each way is faster, slower, or tied within a narrow interval."""
    speedups = (Speedup.of(times["torch"], each) for each in times.values())
    return all(speedup.outcome != "a tie" or speedup.high <= 1.2 * speedup.low for speedup in speedups)


def _measure(
    step: Step, forwards: dict[str, Forward], seconds: float, progress: _Progress
) -> tuple[dict[str, list[float]], dict[str, int]]:
    """Times torch and each way. Returns a step's seconds in each round, and the bytes that it saves for backward."""
    model = step.model

    @functools.lru_cache(maxsize=1)  # so that only the first step of a turn pays for the swap
    def swap(direction: Callable[[Module], Module]) -> None:
        direction(model)

    def run(forward: Forward, stock: bool) -> None:
        swap(step.to_stock if stock else convert)
        with in_torch() if stock else contextlib.nullcontext():
            step(forward)

    everyone: dict[str, Forward] = {"torch": model, **forwards}
    runs = {name: functools.partial(run, each, name in ("torch", "inductor")) for name, each in everyone.items()}
    devices = [t.device for t in tree_leaves((step.args, step.kwargs, [*model.parameters()])) if isinstance(t, Tensor)]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    times: dict[str, list[float]] = {name: [] for name in runs}
    with sandbox(model), torch.autograd.set_multithreading_enabled(False):  # `in_torch` acts only on this thread
        progress("measuring memory")
        saved = {name: saved_bytes(run) for name, run in runs.items()}
        deadline = perf_counter() + seconds
        for samples in rounds(runs, device, seconds, _ROUNDS_IF_UNCLEAR, _SLOW_STEP_SECONDS):
            for name in runs:
                times[name].append(statistics.median(samples[name]))
            done = len(times["torch"])
            progress(f"timed {done} of at least {ROUNDS_FOR_INTERVAL} rounds")
            if done >= ROUNDS_FOR_INTERVAL and perf_counter() >= deadline and _all_clear(times):
                break
    return times, saved


def compare(
    model: Module,
    /,
    *args: Any,
    compiled: bool | None = None,
    inductor: bool = False,
    seconds: float = 2.0,
    **kwargs: Any,
) -> Comparison:
    """Run `model(*args, **kwargs)` forward and backward on stock torch and on fastreg. The model is left as it was.

    It tries `convert` and the compile backend, or with `compiled` only one of them, and with `inductor` also torch's
    compiler. They take turns for about `seconds`. For their agreement, stock's run borrows fastreg's dropout masks.
    """
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds has to be finite and non-negative, but got {seconds}")
    names = ["backend", "convert"] if (is_compiled(model) if compiled is None else compiled) else ["convert", "backend"]
    names = (names if compiled is None else names[:1]) + ["inductor"] * inductor
    progress, step = _Progress(), Step(unwrapped(model), args, kwargs)
    forwards, fields, failures = {}, {}, {}
    for name in names:
        try:
            forwards[name], fields[name] = _prepare(name, step, progress)
        except Exception as error:
            if name == names[0]:
                raise
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]  # the model runs, but not compiled
    times, saved = _measure(step, forwards, seconds, progress)
    ways = {
        name: Way(statistics.median(times[name]), saved[name], Speedup.of(times["torch"], times[name]), **fields[name])
        for name in forwards
    }
    best = "torch"
    for name in LINES:  # a more elaborate way has to be clearly faster
        if name in ways and ways[name].agrees is not False and Speedup.of(times[best], times[name]).outcome == "faster":
            best = name
    return Comparison(ways, failures, best, mode_of(step.model), statistics.median(times["torch"]), saved["torch"])
