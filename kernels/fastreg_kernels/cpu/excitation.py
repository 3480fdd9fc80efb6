"""The passes of squeeze-and-excitation over channels-last maps. One kernel writes either or both of

    out[n, c, i] = x[n, c, i] * gate[n, c]        sums[n, c] = factor * (the sum over i of x[n, c, i] * other[n, c, i])

Without `other` it sums x alone. All tensors have one dtype, and `gate` and `sums` are dense.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastreg_kernels.cpu.flow import Variable, span
from fastreg_kernels.cpu.runtime import Body, Step, kernel
from fastreg_kernels.cpu.simd import F64, LANES, Value, first_lanes, fma, minimum, splat
from fastreg_kernels.cpu.staging import staged

_WIDTH = 2 * LANES  # the channels of a task, which fill a cache line even in halves
_RUN = 32  # positions that are summed in the working precision, before float64 takes over
_GRAIN = 1 << 15  # elements that are worth a thread


def _visit(a: Any, sample: Value, channel: Value) -> None:
    mask, own = first_lanes(a.channels - channel, _WIDTH), sample * a.channels + channel
    gate, total = a.gate and a.gate.load(own, mask), Variable(splat(0, F64, _WIDTH))
    for first in span(0, a.area, _RUN):
        run = Variable(splat(0, a.x.element, _WIDTH))
        for position in span(first, minimum(first + _RUN, a.area)):
            at = (sample * a.area + position) * a.channels + channel
            x = a.x.load(at, mask)
            run.value = run.value + x if a.other is None else fma(x, a.other.load(at, mask), run.value)
            if a.out is not None:
                a.out.store(at, x * gate, mask)
        total.value += run.value.to(F64)
    if a.sums is not None:
        a.sums.store(own, total.value * a.factor, mask)


@kernel
def excitation_kernel() -> Body:
    @staged
    def work(begin: Value, end: Value, a: Any) -> None:
        for task in span(begin, end):
            _visit(a, task // a.blocks, task % a.blocks * _WIDTH)

    return lambda begin, end, a: work(begin, end, a)


def prepare(
    x: Tensor, other: Tensor | None, gate: Tensor | None, out: Tensor | None, sums: Tensor | None, factor: float = 1.0
) -> Callable[..., None]:
    """Prepares a launch (x, other, gate, out, sums) for tensors like these."""
    (batch, channels, height, width), blocks = x.shape, -(-x.shape[1] // _WIDTH)
    sizes = {"channels": channels, "area": height * width, "blocks": blocks, "factor": factor}
    bound = excitation_kernel().bind(x=x, other=other, gate=gate, out=out, sums=sums, **sizes)
    return bound.reusable(Step(batch * blocks, 1 + _GRAIN // (height * width * _WIDTH)))
