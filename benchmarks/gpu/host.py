"""What the host spends on a step of the Triton backend, with no GPU: python -m benchmarks.gpu.host [OP...]

The tensors are tiny and on the CPU, and the driver is a stand-in. So this counts Python, autograd and the allocations,
but not the driver's few microseconds for each launch. Stock torch's step on the same tensors gives the scale.
"""

import argparse

import torch

from benchmarks.gpu import cases, offline
from fastreg.tools.catalogue import Case
from fastreg.tools.libraries import FASTREG, STOCK
from fastreg.tools.timing import time_interleaved
from fastreg.tools.trial import make_inputs, make_module

_SHAPE = (2, 64, 2, 2)


def _step(module, inputs, layers):
    leaves, grad = [*inputs, *module.parameters()], torch.zeros_like(module(*inputs))

    def run():
        y = inputs[0]
        for _ in range(layers):
            y = module(y, *inputs[1:])
        torch.autograd.grad(y, leaves, grad)

    return run


def microseconds(op, layers=1, seconds=2.0):
    """One layer's time, forward and backward, for fastreg and for stock torch.

    Several layers share the cost of starting autograd, as in a model. They need an op that keeps the shape.
    """
    case = Case(op, _SHAPE, cases.NHWC)
    inputs, libraries = make_inputs(case, "cpu", torch.zeros_like), {"fastreg": FASTREG, "stock": STOCK}
    with offline.standing_in("sm_90"):
        runs = {name: _step(make_module(case, nn, "cpu"), inputs, layers) for name, nn in libraries.items()}
        times = time_interleaved(runs, torch.device("cpu"), seconds)
    return {name: time * 1e6 / layers for name, time in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=["batchnorm"], metavar="OP", help="of the catalogue")
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for op in options.ops:
        print(op, *(f"{name} {time:.0f} µs" for name, time in microseconds(op, options.layers).items()), sep="  ")
