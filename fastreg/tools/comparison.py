"""What `compare` returns, and how that is printed."""

from dataclasses import dataclass

from fastreg.tools.explanation import wrapped
from fastreg.tools.timing import Speedup

# The line of code for each way of running the model, from the simplest to the most elaborate.
LINES = {
    "convert": "model = fastreg.convert(model)",
    "backend": 'model = torch.compile(fastreg.convert(model), backend="fastreg")',
    "inductor": "model = torch.compile(model)",
}


@dataclass(frozen=True)
class Way:
    """The measurements of one way to run the model, compared with uncompiled torch."""

    seconds: float  # for a step
    saved_bytes: int  # what that step keeps for backward, parameters aside
    speedup: Speedup
    difference: dict[str, float]  # the relative error from stock torch of "outputs", "gradients" and "buffers"
    calls: dict[str, int]  # how many of fastreg's ops a forward pass ran on each backend
    agrees: bool | None  # None if there is no verdict
    verdict: str


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured. Print it, or read its fields. The properties are those of the first way."""

    ways: dict[str, Way]  # by their names in LINES
    failures: dict[str, str]  # the error of each way that did not compile
    best: str  # the name of the way to use, or "torch"
    mode: str  # "training", "eval" or "mixed", as in `explain`
    torch_seconds: float
    torch_saved_bytes: int

    @property
    def _first(self) -> Way:
        return next(iter(self.ways.values()))

    @property
    def setup(self) -> str:
        compiled = next(iter(self.ways)) == "backend"
        return 'converted and compiled with backend="fastreg"' if compiled else "converted, not compiled"

    @property
    def seconds(self) -> dict[str, float]:
        return {"torch": self.torch_seconds, "fastreg": self._first.seconds}

    @property
    def saved_bytes(self) -> dict[str, int]:
        return {"torch": self.torch_saved_bytes, "fastreg": self._first.saved_bytes}

    @property
    def speedup(self) -> float:
        return self._first.speedup.ratio

    @property
    def difference(self) -> dict[str, float]:
        return self._first.difference

    @property
    def calls(self) -> dict[str, int]:
        return self._first.calls

    @property
    def agrees(self) -> bool:
        return bool(self._first.agrees)

    @property
    def verdict(self) -> str:
        return self._first.verdict

    @property
    def line(self) -> str:
        """The line of code to use. It is empty if the model is best left as it is."""
        return LINES.get(self.best, "")

    def __repr__(self) -> str:
        passes = "Forward and backward" if "gradients" in self.difference else "Forward only"
        lines = [
            wrapped(f"{passes}, in {self.mode} mode, against uncompiled torch."),
            f"{'':8}{'step, ms':>11}{'saved, MB':>11}  speed-up (95% interval)",
            _row("torch", self.torch_seconds, self.torch_saved_bytes),
            *(f"{_row(name, way.seconds, way.saved_bytes)}  {way.speedup}" for name, way in self.ways.items()),
            *(wrapped(f"{name}: {_remarks(way)}") for name, way in self.ways.items()),
            *(wrapped(f"{name}: It failed with {error}") for name, error in self.failures.items()),
            f"Use: {self.line}" if self.line else "Keep stock torch: no way is both right and clearly faster here.",
        ]
        return "\n".join(lines)


def _row(name: str, seconds: float, saved_bytes: int) -> str:
    return f"{name:8}{seconds * 1e3:11.2f}{saved_bytes / 1e6:11.2f}"


def _remarks(way: Way) -> str:
    if not way.difference:
        return way.verdict
    gaps = ", ".join(f"{what} {value:.1e}" for what, value in way.difference.items())
    calls = ", ".join(f"{count} on {backend}" for backend, count in way.calls.items()) or "none"
    return f"{way.verdict} Relative difference: {gaps}. Calls in a forward pass: {calls}."
