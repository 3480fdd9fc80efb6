"""What the machine code of each case must show: python -m tests.gpu.proofs TARGET... It needs no GPU."""

import sys

import torch

import fastreg
from benchmarks.gpu import offline, page
from benchmarks.gpu.cases import CASES, NCHW, NHWC, PORTABLE, half, trial
from fastreg.tools.catalogue import Case

# An H100 issues 29.6e12 instructions a second, which at 3 TB/s is about 10 per byte.
INSTRUCTIONS_PER_BYTE = 10
RANDOM_BUDGET = {"dropout": {"bfloat16": 19, "float32": 38}, "noise": {"bfloat16": 30, "float32": 38}}
COMPUTE_BOUND = ("gelu_dropout",)
# These move a byte per channel, per sample or per dropped square, or gather pixels one at a time.
NARROW_KERNELS = ("parameter_gradients", "draw_mask", "clear_blocks", "augment")
SINE_TABLE_BYTES = 32  # libdevice keeps that of its slow path for huge angles on the stack


def check_launch(case, launch, target):
    name, code = launch.compiled.name.removeprefix("fastreg_"), offline.read_code(launch.compiled)
    where = f"{case}, {name}: {code}"
    assert code.spilled_bytes <= (SINE_TABLE_BYTES if name == "augment" else 0), where
    if name in NARROW_KERNELS or launch.tensors[0].shape == case.shape[:1]:  # the latter draws drop path's factors
        return
    assert code.barriers == 0 or name == "count_kept", where
    pooled = "pool" in case.op
    # A pool over contiguous maps works on whole lines, so it is as wide as a power of two that divides theirs.
    line = case.shape[3] * getattr(torch, case.dtype).itemsize * 8
    narrow = pooled and case.layout == NCHW and line % 128 and name != "moments"
    assert max(code.loads + code.stores) == (line & -line if narrow else 128), where
    if not pooled:
        assert 128 in code.loads and (128 in code.stores or not code.stores), where

    elements = offline.elements_per_thread(launch)
    if target.startswith("sm") and elements and not narrow and case.op not in COMPUTE_BOUND:
        moved = sum(t.nbytes for t in launch.tensors if t is not None) / torch.Size(case.shape).numel()
        budget = RANDOM_BUDGET.get(case.op, {}).get(case.dtype, INSTRUCTIONS_PER_BYTE * moved)
        assert code.instructions / elements <= budget, where
        threads = launch.programs * launch.compiled.metadata.num_warps * 32
        assert threads >= 0.7 * 256 * offline.TARGETS[target][1], f"{where} leaves the chip idle"


def check_case(case, target):
    launches = offline.launches(case, target)
    assert len(launches) == case.entry.launches - (case.mode == "frozen"), case  # running statistics need no sums
    for launch in launches:
        check_launch(case, launch, target)
    for batch, rate in ((1, 0.001), (32, 0.9)):
        again = offline.launches(case._replace(shape=(batch, *case.shape[1:]), rate=rate), target)
        assert [launch.compiled for launch in again] == [launch.compiled for launch in launches], f"{case} recompiles"


def check_repeated_launches():
    """A repeated launch skips Triton's own argument handling, so it must hand over what that would."""
    with offline.capture("sm_90") as launches:
        step = trial(half("bn_relu", (2, 64, 4, 4), NHWC), "cpu").run  # this launches forward once
        step()
        step()
    found = [(launches[0], launches[2]), (launches[1], launches[3]), *zip(launches[4:6], launches[8:], strict=True)]
    for first, repeated in found:
        pointers = len(first.tensors)
        assert isinstance(first.arguments[0], torch.Tensor)
        assert repeated.arguments[:pointers] == tuple(t if t is None else t.data_ptr() for t in repeated.tensors)
        assert repeated.arguments[pointers:] == first.arguments[pointers:]
        assert (repeated.compiled, repeated.programs) == (first.compiled, first.programs)

    layer, x = fastreg.nn.Dropout(), torch.empty(4100)
    with offline.capture("sm_90") as launches:
        for start in (0, 1, 4):
            layer(x[start:])
    assert [max(offline.read_code(launch.compiled).loads) for launch in launches] == [128, 64, 128]  # 64: the seed


def check_extremes():
    for case in (
        half("dropout", (2**31 + 5, 1, 1, 1)),
        half("bn_relu_dropout", (2**14 + 1, 64, 56, 56), NHWC),
        Case("bn_silu", (256, 64, 28, 28), dtype="float64"),
    ):
        for launch in offline.launches(case, "sm_90"):
            code = offline.read_code(launch.compiled)
            assert code.spilled_bytes == 0 and 128 in code.loads, f"{case}: {code}"
            assert launch.programs < 2**31


def main(target):
    for case in CASES if target == "sm_90" else PORTABLE:
        check_case(case, target)
    if target == "sm_90":
        check_repeated_launches()
        check_extremes()
        assert page.page(CASES[:1]).count("| perturb | 4.00 ") == 2


if __name__ == "__main__":
    for name in sys.argv[1:]:
        main(name)
