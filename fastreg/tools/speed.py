"""The timings that end `fastreg check`: each kernel family's speed relative to a copy, and where it beats torch."""

import itertools
from collections.abc import Mapping

import torch

from fastreg.tools.catalogue import Case
from fastreg.tools.libraries import FASTREG, STOCK
from fastreg.tools.timing import time_interleaved
from fastreg.tools.trial import Trial, make_inputs, make_module

# One sample each, of about 0.4 MB.
FAMILIES = [
    *(
        Case(op, (1, 64, 56, 56), "channels_last", dtype="bfloat16")
        for op in ("dropout", "channel_dropout", "bn_relu", "bn_relu_pool3", "gn_silu", "penalty")
    ),
    Case("dropout_add_layer_norm", (1, 256, 768), dtype="bfloat16"),
    Case("warp", (1, 3, 256, 256), mode="no_grad", dtype="bfloat16"),
]
_LARGEST_GPU_INPUT, _LARGEST_CPU_INPUT = 420e6, 52e6  # bytes. A fast GPU needs that many to hide the host's time
_INPUTS_IN_MEMORY = 24  # a step of stock torch and one of fastreg's fit in this many times their input
_SECONDS = 0.1  # for each size


def _step_seconds(case: Case, device: torch.device) -> dict[str, float]:
    """A step's seconds for fastreg, for a copy of the input and, except for an augmentation, for stock torch."""
    inputs = make_inputs(case, device)
    ours, source = Trial(case, make_module(case, FASTREG, device), inputs), inputs[0].detach()
    target = source.clone()
    runs = {"fastreg": ours.run, "copy": lambda: target.copy_(source)}
    if case.tracked:
        runs["torch"] = Trial(case, make_module(case, STOCK, device), inputs, grads=ours.grads).run
    return time_interleaved(runs, device, _SECONDS)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.3g} MB"


def _comparison(seconds: Mapping[int, Mapping[str, float]]) -> str:
    """Describes the speed-up at the largest size, and the size from which fastreg wins at every larger one."""
    gains = {size: seconds[size]["torch"] / seconds[size]["fastreg"] for size in sorted(seconds, reverse=True)}
    wins = list(itertools.takewhile(lambda size: gains[size] > 1, gains))
    verdict = f"faster from {_megabytes(wins[-1])}" if wins else "not faster"
    return f"{gains[max(gains)]:.2f}x torch, {verdict}"


def figures(sample: Case, device: torch.device) -> str:
    """Times the selected backend's kernels on batches of 1, 2, 4 and so on of the sample."""
    largest = _LARGEST_CPU_INPUT
    if device.type == "cuda":
        torch.cuda.empty_cache()
        largest = min(_LARGEST_GPU_INPUT, torch.cuda.mem_get_info(device)[0] / _INPUTS_IN_MEMORY)
    batches = (2**power for power in range(max(int(largest // sample.nbytes), 1).bit_length()))
    cases = (sample._replace(shape=(batch, *sample.shape[1:])) for batch in batches)
    seconds = {case.nbytes: _step_seconds(case, device) for case in cases}
    size = max(seconds)
    copies = sample.entry.moved / 2 if sample.tracked else 1  # a copy reads and writes once, and so does a warp
    share = copies * seconds[size]["copy"] / seconds[size]["fastreg"]
    found = f"at {_megabytes(size)}: {share:.0%} of a copy's {2 * size / seconds[size]['copy'] / 1e9:.0f} GB/s"
    return f"{found}, {_comparison(seconds)}" if sample.tracked else found
