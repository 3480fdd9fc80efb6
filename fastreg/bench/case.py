"""What a benchmark is made of: a group names its cases, and each builds the work to check and time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.tools.timing import Run

OURS = "fastreg"


# Of the error's norm relative to the expected norm.
TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


class Settings(NamedTuple):
    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32
    compile: bool = True  # whether torch.compile is among the peers
    cuda_graphs: bool = False


@dataclass
class Work:
    runs: Mapping[str, Run]  # one whole step each: OURS, then its peers
    check: Run  # raises WrongResult unless fastreg's step is right
    traffic: int = 0  # the fewest bytes that a step can read and write; 0 where that has no meaning
    notes: Mapping[str, str | float] = field(default_factory=dict)  # further columns of the table
    capturable: bool = True  # whether the runs can be CUDA graphs


class Benchmark(NamedTuple):
    """A case as a group times it."""

    name: str
    build: Callable[[Settings], Work]


class Target(NamedTuple):
    """How many times better than the best of some peers fastreg should be."""

    mean: float | None = None  # geometric, over the cases
    worst: float | None = None
    peers: tuple[str, ...] = ()  # all of them, if empty
    cases: str = ""  # only the cases whose name contains this
    quantity: str = "seconds"  # or "saved_bytes"


class Group(NamedTuple):
    name: str
    title: str
    cases: Sequence[Benchmark]
    targets: Sequence[Target] = (Target(),)
    requires: Sequence[str] = ()  # packages that fastreg itself does not depend on


class WrongResult(AssertionError):
    """A case failed its check, so it is not timed."""


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float | None = None) -> None:
    """Raise WrongResult unless the error's norm is within `tolerance` of the expected norm."""
    if actual.shape != expected.shape:
        raise WrongResult(f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    tolerance = tolerance or TOLERANCE[actual.dtype]
    expected = expected.detach().double()
    error, size = float((actual.detach().to(expected) - expected).norm()), float(expected.norm())
    if not error <= tolerance * size:
        raise WrongResult(f"{what} is off by {error:.3g} where its norm is {size:.3g}")


def compiled(function: Callable[..., Any], backend: str = "inductor") -> Callable[..., Any]:
    """The code for one static shape. With `fullgraph`, Dynamo raises where it would fall back to eager."""
    import fastreg.fusion.compile  # noqa: F401  # registers the backend where fastreg is not installed

    return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)
