"""Masks that several elements share: per channel, per sample, and DropBlock's squares.

A mask holds a byte per decision, 1 for kept. Byte i of a plain mask is element i of `fastreg_kernels.noise`'s masks.
DropBlock draws such a decision for each place where a square fits, in the order of a contiguous
[N, C, H - size + 1, W - size + 1] tensor, and clears the square whose top left corner is at each dropped place.
"""

from typing import NamedTuple


class Sharing(NamedTuple):
    """How elements share a mask: the tensor's memory is viewed as [outer, repeat, inner], the mask as [outer,
    inner].
    """

    repeat: int
    inner: int

    @property
    def by_runs(self) -> bool:
        """Whether each byte serves one run of neighbours. Otherwise each row of `inner` elements has a row of bytes."""
        return self.inner == 1

    @property
    def segment(self) -> int:
        """The length of such a run or row."""
        return self.repeat if self.by_runs else self.inner
