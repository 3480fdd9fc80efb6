"""Early stopping: Keras's patience rule, and the criteria of Prechelt 1998, "Early Stopping - But When?"."""

import copy
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from fastreg.training.wrappers import KEY_PREFIXES, unwrapped

_FORMAT_VERSION = 1


def _check_count(name: str, value: int, least: int) -> None:
    if operator.index(value) < least:
        raise ValueError(f"{name} has to be at least {least}, but got {value}")


def _check_alpha(alpha: float) -> None:
    if not alpha >= 0:
        raise ValueError(f"alpha has to be non-negative, but got {alpha}")


def _excess(value: float, least: float) -> float:
    """value / least - 1, extended to a `least` that is negative, zero or infinite."""
    if value <= least:
        return 0.0
    return (value - least) / abs(least) if least and math.isfinite(least) else math.inf


def _generalization_loss(errors: Sequence[float]) -> float:
    return 100 * _excess(errors[-1], min(errors)) if errors[-1] < math.inf else math.inf


@dataclass(frozen=True)
class GL:
    """Stop once the validation error is more than `alpha` percent above its lowest so far."""

    alpha: float

    def __post_init__(self) -> None:
        _check_alpha(self.alpha)

    def met(self, errors: Sequence[float], train_losses: Sequence[float]) -> bool:
        return _generalization_loss(errors) > self.alpha


@dataclass(frozen=True)
class PQ:
    """At the end of each strip of epochs, stop if GL's percentage divided by the training progress exceeds `alpha`.

    Progress is 1000 * (mean / lowest - 1) of the strip's training losses.
    """

    alpha: float
    strip: int = 5

    def __post_init__(self) -> None:
        _check_alpha(self.alpha)
        _check_count("strip", self.strip, 2)

    def met(self, errors: Sequence[float], train_losses: Sequence[float]) -> bool:
        if len(errors) % self.strip:
            return False
        losses = train_losses[-self.strip :]
        progress = 1000 * _excess(sum(losses) / self.strip, min(losses)) if math.isfinite(sum(losses)) else 0.0
        return _generalization_loss(errors) > self.alpha * progress


@dataclass(frozen=True)
class UP:
    """Stop once the validation error has risen over each of `strips` successive strips of epochs."""

    strips: int
    strip: int = 5

    def __post_init__(self) -> None:
        _check_count("strips", self.strips, 1)
        _check_count("strip", self.strip, 1)

    def met(self, errors: Sequence[float], train_losses: Sequence[float]) -> bool:
        if len(errors) % self.strip or len(errors) <= self.strips * self.strip:
            return False
        ends = errors[-1 - self.strips * self.strip :: self.strip]
        return all(later > earlier or later == math.inf for earlier, later in itertools.pairwise(ends))


def _number(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def snapshot(model: Module) -> dict[str, Any]:
    """A copy of the model's state, kept off the accelerator."""
    state = unwrapped(model).state_dict()
    for key, value in state.items():
        state[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    return state


def _without_wrappers(state: dict[str, Any], model: Module) -> dict[str, Any]:
    """Strip the prefixes that wrappers put on a stored state's keys, until they are the model's keys."""
    keys = model.state_dict().keys()
    while state and state.keys() != keys:
        prefix = next((prefix for prefix in KEY_PREFIXES if all(key.startswith(prefix) for key in state)), None)
        if prefix is None:
            break
        consume_prefix_in_state_dict_if_present(state := copy.deepcopy(state), prefix)
    return state


class EarlyStopping:
    """Says when a validation metric has stopped improving, and keeps the best epoch's weights and buffers.

    By default it stops when Keras's callback would: after `patience` epochs in which the metric has not beaten both its
    best and `baseline` by more than `min_delta`. A `criterion` (GL, PQ or UP) takes the place of that rule. Epochs
    before `start_from_epoch` do not count, and NaN is never an improvement.
    """

    def __init__(
        self,
        patience: int = 0,
        min_delta: float = 0,
        mode: str = "min",
        baseline: float | None = None,
        start_from_epoch: int = 0,
        criterion: GL | PQ | UP | None = None,
    ) -> None:
        _check_count("patience", patience, 0)
        _check_count("start_from_epoch", start_from_epoch, 0)
        if mode not in ("min", "max"):
            raise ValueError(f"mode has to be 'min' or 'max', but got {mode!r}")
        if not math.isfinite(min_delta) or math.isnan(baseline or 0):
            raise ValueError(f"min_delta has to be finite and baseline a number, but got {min_delta} and {baseline}")
        if not isinstance(criterion, GL | PQ | UP | None):
            raise TypeError(f"criterion has to be a GL, PQ or UP from fastreg.training, but got {criterion!r}")
        if criterion and (patience or baseline is not None):
            raise ValueError("a criterion takes the place of patience and baseline: give one or the other")
        self.patience, self.min_delta, self.mode, self.baseline = patience, abs(min_delta), mode, baseline
        self.start_from_epoch, self.criterion = start_from_epoch, criterion
        self.epoch = 0  # how many epochs have been reported
        self.wait = 0
        self.best: float | None = None
        self.best_epoch: int | None = None  # counted from 0
        self._best_state: dict[str, Any] | None = None
        self._errors: list[float] = []  # the counted metrics, signed so that lower is better, with infinity for NaN
        self._train_losses: list[float] = []

    def _beats(self, metric: float, other: float | None) -> bool:
        if other is None:
            return not math.isnan(metric)
        return metric + self.min_delta < other if self.mode == "min" else metric - self.min_delta > other

    def step(
        self, metric: SupportsFloat, model: Module | None = None, *, train_loss: SupportsFloat | None = None
    ) -> bool:
        """Report an epoch, and return whether to stop. `restore` needs the `model`, and PQ the `train_loss`."""
        if train_loss is None and isinstance(self.criterion, PQ):
            raise ValueError("the PQ criterion needs each epoch's train_loss")
        value, loss = _number(metric), math.nan if train_loss is None else _number(train_loss)
        counts = self.epoch >= self.start_from_epoch
        improved = counts and self._beats(value, self.best)
        if improved:
            self._best_state = None if model is None else snapshot(model)
            self.best, self.best_epoch = value, self.epoch
        self.epoch += 1
        if not counts:
            return False
        self.wait = 0 if improved and self._beats(value, self.baseline) else self.wait + 1
        self._errors.append(math.inf if math.isnan(value) else value if self.mode == "min" else -value)
        self._train_losses.append(loss)
        return self.should_stop

    @property
    def should_stop(self) -> bool:
        """What `step` returned for the latest epoch. It is also right after `load_state_dict`."""
        if not self._errors:
            return False
        if self.criterion:
            return self.criterion.met(self._errors, self._train_losses)
        return self.best_epoch != self.epoch - 1 and self.epoch > 1 and self.wait >= self.patience

    def keep(self, state: dict[str, Any]) -> None:
        """Store a `snapshot` as the best epoch's weights, for when the model no longer holds them at `step`."""
        self._best_state = state

    def restore(self, model: Module) -> None:
        """Load the best epoch's weights and buffers into the model."""
        if self.best_epoch is None:
            raise RuntimeError("there is no best epoch to restore: none that counts has had a metric other than NaN")
        if self._best_state is None:
            raise RuntimeError(f"the best epoch ({self.best_epoch}) was not kept: pass the model to step()")
        model = unwrapped(model)
        model.load_state_dict(_without_wrappers(self._best_state, model))

    def state_dict(self) -> dict[str, Any]:
        """The progress so far, best weights included. The constructor's arguments are not part of it."""
        return {
            "format_version": _FORMAT_VERSION,
            "mode": self.mode,
            "epoch": self.epoch,
            "wait": self.wait,
            "best": self.best,
            "best_epoch": self.best_epoch,
            "best_state": self._best_state,
            "errors": list(self._errors),
            "train_losses": list(self._train_losses),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format_version") != _FORMAT_VERSION or state.keys() != self.state_dict().keys():
            raise ValueError(f"this is not an EarlyStopping state of format version {_FORMAT_VERSION}")
        if state["mode"] != self.mode:
            raise ValueError(f"the state was saved with mode {state['mode']!r}, not {self.mode!r}")
        self.epoch, self.wait = state["epoch"], state["wait"]
        self.best, self.best_epoch, self._best_state = state["best"], state["best_epoch"], state["best_state"]
        self._errors, self._train_losses = list(state["errors"]), list(state["train_losses"])
