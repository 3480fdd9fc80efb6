"""What `explain` returns, and how that is printed."""

import shutil
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from torch.nn import Module

_STEPS_COLUMN = 30  # the widest that this column gets. A longer chain shifts only its own row


def wrapped(line: str, indent: int = 2) -> str:
    """The line, wrapped to the terminal's width."""
    width = max(shutil.get_terminal_size().columns, indent + 10)
    return textwrap.fill(line, width, subsequent_indent=" " * indent, break_on_hyphens=False)


def mode_of(model: Module) -> str:
    return "training" if model.training else "mixed" if any(layer.training for layer in model.modules()) else "eval"


class Entry(NamedTuple):
    """One chain, or one operation that could have been part of one."""

    layers: tuple[str, ...]  # their names in the model
    steps: tuple[str, ...]
    backend: str  # "numba", "triton" or "torch"; empty for a forward that fastreg does not know
    reason: str = ""  # why it is not fused, or why the chain goes no further

    @property
    def fused(self) -> bool:
        return len(self.steps) > 1 and self.backend in ("numba", "triton")


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. Print it, or read its fields."""

    setup: str
    entries: list[Entry]  # in the order in which they ran
    warnings: list[str]
    mode: str  # "training", "eval", or "mixed" for a model in eval with layers that are not
    advice: str = ""  # what compiling was found to do, if it was tried

    def _table(self) -> list[str]:
        """The table's lines. Entries that differ only in their layers' names share a row."""
        groups: dict[tuple, list[Entry]] = {}
        for entry in self.entries:
            groups.setdefault(entry[1:], []).append(entry)
        digits = max((len(str(len(group))) for group in groups.values()), default=0)
        column = min(_STEPS_COLUMN, max((len(" > ".join(entry.steps)) for entry in self.entries), default=0))
        lines = []
        for first, *others in groups.values():
            start = f"  {1 + len(others):{digits}} {'fused' if first.fused else 'alone'}  {first.backend:6} "
            names = ", ".join(first.layers) + f" and {len(others)} more" * bool(others)
            lines.append(wrapped(f"{start}{' > '.join(first.steps):{column}}  {names}", len(start) + 2))
            if first.reason:
                lines.append(wrapped(" " * (len(start) + 2) + first.reason, len(start) + 2))
        return lines

    def __repr__(self) -> str:
        fused = sum(entry.fused for entry in self.entries)
        heading = f"{self.setup}, in {self.mode} mode: {fused} fused, {len(self.entries) - fused} alone"
        remarks = [self.advice, *(f"Warning: {warning}" for warning in self.warnings[:1])]
        if self.mode == "eval":
            remarks.insert(0, "Dropout and noise are off in eval mode. For a training step, call model.train() first.")
        if len(self.warnings) > 1:
            remarks.append(f"Noise reaches {len(self.warnings)} norms in all, which the field `warnings` names.")
        return "\n".join([wrapped(heading), *self._table(), *map(wrapped, filter(None, remarks))])
