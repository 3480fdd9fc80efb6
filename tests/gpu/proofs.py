"""What the machine code of each case must show. It needs no GPU.

python -m tests.gpu.proofs              # each case for one target, as in CI
python -m tests.gpu.proofs TARGET...    # every family of kernels for each of these, and every case for sm_90
"""

import functools
import itertools
import sys
from unittest import mock

import torch
import triton
from triton.runtime import driver

from benchmarks.gpu import offline, page
from benchmarks.gpu.cases import CASES, NCHW, NHWC, PORTABLE, SWEPT, half, trial
from fastreg.tools.catalogue import Case
from fastreg_kernels.gpu import dropout
from fastreg_kernels.gpu.launch import Prepared
from fastreg_kernels.noise import terms

FLOAT64_BUDGET = 60  # for a whole kernel. A consumer GPU takes 16 cycles for each
# An H100 issues 29.6e12 instructions a second, which at 3 TB/s is about 10 per byte.
INSTRUCTIONS_PER_BYTE = 10
RANDOM_BUDGET = {"dropout": {"bfloat16": 19, "float32": 38}, "noise": {"bfloat16": 30, "float32": 38}}
MASK_INSTRUCTIONS = 3  # every channel reads the norm's mask again, which moves no bytes but is unpacked and counted
# Bytes that may spill. These GPUs can issue three times an H100's instructions for each byte that they move.
SPILLS = {("bn_relu_pool3", "sm_86"): 64, ("bn_relu_pool3", "sm_89"): 64}
COMPUTE_BOUND = ("gelu_dropout",)
# These move a few bytes per channel, per sample or per dropped square, or gather pixels one at a time.
MERGES = ("merge_moments", "merge_sums")
NARROW_KERNELS = (*MERGES, "draw_mask", "clear_blocks", "augment")
SINE_TABLE_BYTES = 32  # libdevice keeps that of its slow path for huge angles on the stack


def in_turn(cases, key=lambda case: case):
    """Pairs each case with one target. Cases with equal keys get the same target, so that they share compiled code."""
    targets, turns = list(offline.TARGETS), {}
    return [(case, targets[turns.setdefault(key(case), len(turns)) % len(targets)]) for case in cases]


def read(launch, case, spilled_bytes=0):
    """The kernel's name, its code and what to say of a failure, after the checks that hold for every launch."""
    name, code = launch.compiled.name.removeprefix("fastreg_"), offline.read_code(launch.compiled)
    where = f"{case}, {name} for {launch.compiled.metadata.target.arch}: {code}"
    assert code.spilled_bytes <= (SINE_TABLE_BYTES if name == "augment" else spilled_bytes), where
    assert code.float64 <= FLOAT64_BUDGET or launch.tensors[0].dtype == torch.float64, where
    return name, code, where


def check_launch(case, launch, target):
    name, code, where = read(launch, case, SPILLS.get((case.op, target), 0))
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
        budget += MASK_INSTRUCTIONS * ("masked" in case.op)
        assert code.instructions / elements <= budget, where
        threads = launch.programs * launch.compiled.metadata.num_warps * 32
        assert threads >= 0.7 * 256 * offline.TARGETS[target][1], f"{where} leaves the chip idle"


def check_case(case, target):
    launches = offline.launches(case, target)
    sweeps = [launch for launch in launches if not launch.compiled.name.endswith(MERGES)]
    assert len(sweeps) == case.entry.launches // (1 + (case.mode == "frozen")), case  # running statistics need no sums
    for launch in launches:
        check_launch(case, launch, target)
    for batch, rate in ((1, 0.001), (32, 0.9)):
        again = offline.launches(case._replace(shape=(batch, *case.shape[1:]), rate=rate), target)
        assert [launch.compiled for launch in again] == [launch.compiled for launch in launches], f"{case} recompiles"


def _handed_to_the_driver(run):
    """The kernel, grid and arguments of each launch. A tensor stands as its address."""
    offline.handed.clear()
    run()
    found = [(*each[:3], each[4], *each[offline.LAUNCHER_ARGUMENTS :]) for each in offline.handed]
    return [[each.data_ptr() if isinstance(each, torch.Tensor) else each for each in launch] for launch in found]


def check_repeated_launches():
    """A series skips Triton's own argument handling, so it must hand over what that would, to the same code."""
    empty = functools.cache(torch.empty_strided)  # so that each step has the same addresses
    with offline.standing_in("sm_90"), mock.patch.object(torch, "empty_strided", empty):
        step = trial(half("bn_add_relu", (2, 1024, 14, 14)), "cpu").run
        with mock.patch("fastreg_kernels.gpu.launch.direct_launch_failure", "turned off"):
            step()
            expected = _handed_to_the_driver(step)
        step()
        with mock.patch.object(Prepared, "__call__", None):
            assert _handed_to_the_driver(step) == expected and len(expected) == 4


def check_specialisations():
    """One series meets a misaligned tensor, a profiler, a debugger and, on AMD, a storage too large for a buffer."""
    x, seed, hooks = torch.empty(4100), torch.empty(1, dtype=torch.int64), triton.knobs.runtime.launch_enter_hook
    whole, shifted = x[:4096], x[1:4097]
    small, large = (torch.empty(size, device="meta")[:4096] for size in (2**29 - 1, 2**29))
    for target, usual, other in (("sm_90", whole, shifted), ("gfx942", small, large)):
        with offline.standing_in(target):
            series = dropout.prepare("dropout", terms("dropout", 0.5), usual)
            calls = [functools.partial(series, each, each, seed) for each in (usual, other)]
            kernels = [_handed_to_the_driver(call)[0][3] for call in calls]
            assert kernels[0] != kernels[1]
            with mock.patch.object(driver.active, "get_current_target", None):  # which is slow on AMD
                assert _handed_to_the_driver(calls[0])[0][3] == kernels[0]
            assert _handed_to_the_driver(calls[1])[0][3] == kernels[1]
            with mock.patch.object(hooks, "calls", [print]):
                calls[0]()
            assert hooks in offline.handed[-1]
            with mock.patch.object(triton.knobs.runtime, "debug", True):
                assert _handed_to_the_driver(calls[0])[0][3] != kernels[0]
            assert _handed_to_the_driver(calls[0])[0][3] == kernels[0]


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
            assert (code.float64 > FLOAT64_BUDGET) == (case.dtype == "float64"), f"{case}: {code}"


def main(targets):
    chosen = [(case, target) for target in targets for case in (CASES if target == "sm_90" else PORTABLE)]
    for case, target in chosen or in_turn(CASES, lambda case: (case.shape, case.layout, case.dtype)):
        check_case(case, target)
    others = SWEPT[len(CASES) :]  # those with a backward pass have proofs of their own
    for case, target in itertools.product(others, targets) if targets else in_turn(c for c in others if not c.tracked):
        for launch in offline.launches(case, target):
            read(launch, case)
    if not targets or "sm_90" in targets:
        check_repeated_launches()
        check_specialisations()
        check_extremes()
        assert page.page(CASES[1:2]).count("| perturb | 8.00 ") == 2


if __name__ == "__main__":
    main(sys.argv[1:])
