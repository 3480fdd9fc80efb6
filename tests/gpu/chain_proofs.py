"""Every formula and every norm of the chain compiles for a GPU: python -m tests.gpu.chain_proofs [TARGET...]"""

import itertools
import sys
from types import SimpleNamespace
from typing import NamedTuple

import torch

from benchmarks.gpu import offline
from fastreg_kernels import noise
from fastreg_kernels.chain import ACTIVATIONS, Backward, Chain, Forward
from fastreg_kernels.gpu import chain as kernels
from tests.gpu.proofs import MERGES, in_turn, read


class Work(NamedTuple):
    chain: Chain
    shape: tuple[int, ...] = (64, 2**16)
    last: bool = False
    launches: int = 2  # in both directions
    dtype: torch.dtype = torch.bfloat16
    processes: int = 0


_KINDS = (*noise.MASKED, *noise.GAUSSIAN)
FORMULAS = [
    Work(Chain(pre, post=post, noise=kind))
    for pre, post, kind in itertools.zip_longest(ACTIVATIONS[::2], ACTIVATIONS[1::2], _KINDS, fillvalue="")
]
FORMULAS.append(Work(Chain("elu", post="mish"), dtype=torch.float64))
NORMS = [
    Work(Chain(norm="group", post="silu", noise="dropout", groups=32), (32, 320, 64, 64), True, 7),
    Work(Chain(norm="group", post="leaky_relu"), (64, 256, 16, 16), False, 5),
    Work(Chain(norm="batch", post="relu", masked=True), (64, 256, 1001), False, 4, torch.float32),
    Work(Chain(norm="batch", masked=True), (256, 64, 56, 56), True, 6, processes=8),
]


def launches(work, target):
    def meta(shape, dtype=torch.float32, wanted=True):
        return torch.empty(shape, dtype=dtype, device="meta") if wanted else None

    chain, (samples, channels, *sides) = work.chain, work.shape
    x = meta((samples, *sides, channels), work.dtype).movedim(-1, 1) if work.last else meta(work.shape, work.dtype)
    vector, running = meta(channels, wanted=chain.norm), meta(channels, wanted=chain.norm == "batch")
    mask, seed = meta((samples, *sides), torch.bool, chain.masked), meta(1, torch.int64, chain.noise)
    stats = meta(chain.stats_shape(samples, channels), torch.float64, chain.norm)
    forward = Forward(x, None, None, vector, vector, running, running, None, None, mask, seed, x, stats, None)
    backward = Backward(x, x, None, None, vector, vector, None, mask, seed, stats, None, x, None, None, vector, vector)
    others = SimpleNamespace(gathered=lambda local: local.repeat(work.processes, 1, 1), summed=lambda local: local)
    with offline.capture(target) as found:
        kernels.prepare_forward(chain, forward)(forward, others if work.processes else None)
        kernels.prepare_backward(chain, backward)(backward, others if work.processes else None)
    return found


def check(work, target):
    found = launches(work, target)
    assert len(found) == work.launches, work
    for launch in found:
        name, code, where = read(launch, work)
        if name not in MERGES:
            assert code.barriers == 0 and 128 in code.loads and max(code.stores, default=128) == 128, where
            assert work.chain.norm or set(code.stores) == {128}, where
    again = launches(work._replace(shape=(1, *work.shape[1:]), processes=work.processes // 2), target)
    assert [launch.compiled for launch in again] == [launch.compiled for launch in found], f"{work} recompiles"


def main(targets):
    for work, target in itertools.product(NORMS + FORMULAS, targets) if targets else in_turn(NORMS + FORMULAS):
        check(work, target)


if __name__ == "__main__":
    main(sys.argv[1:])
