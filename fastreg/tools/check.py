"""`fastreg check`: compares each kernel on a device with float64 on the CPU, using the same random numbers.

The list is short because each check compiles a kernel or two. Together they cover every dtype and layout. On a GPU, the
timings from `speed.py` follow.
"""

import argparse
import platform
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastreg import torch_internals as internals
from fastreg.augment.stages import Images, plan_stages
from fastreg.ops import route
from fastreg.ops.augment import reference as augment_reference
from fastreg.ops.draws import draw_seed
from fastreg.tools import machine, speed, stream
from fastreg.tools.catalogue import CATALOGUE, Case
from fastreg.tools.libraries import FASTREG, STOCK, Call, Library, attention_with, library
from fastreg.tools.trial import Trial, make_inputs, make_module
from fastreg_kernels.attention import noise_shape
from fastreg_kernels.augment import DRAWS

CHECKS = {
    name: Case(op, entry.shapes.check, **fields)
    for op, entry in CATALOGUE.items()
    for name, fields in entry.checks.items()
}
# The error allowed, relative to the largest expected value. A half type may be off by one unit in the last place.
_ROUNDING = {"float64": 1e-11, "float32": 1e-5, "bfloat16": 2**-7, "float16": 2**-10, "uint8": 0}
_SEED = 1


def limit(case: Case) -> float:
    roundings = case.entry.roundings if case.dtype in ("bfloat16", "float16") else 1
    return max(roundings * _ROUNDING[case.dtype], case.entry.error)


def _exact_library(like: Tensor) -> Library:
    """Stock torch's layers, except that the random ones use the numbers that fastreg draws for this input and _SEED."""
    torch.manual_seed(_SEED)
    seed = int(draw_seed(like.device))

    def noise(name: str, *settings: Any) -> Module:
        return Call(lambda x: stream.NOISES[name].apply(seed, like.stride(), x, *settings))

    def attention(p: float) -> Module:
        ones = torch.ones(noise_shape(like, like), dtype=torch.float64)
        return Call(partial(attention_with, stream.NOISES["Dropout"].apply(seed, ones.stride(), ones, p)))

    def augment(*args: Any, **options: Any) -> Module:
        uniforms = (stream.words(seed, len(like) * DRAWS) >> 8).view(-1, DRAWS).double() / 2**24
        stage = plan_stages(FASTREG.ImageAugment(*args, **options), Images.like(like.cpu()), True).main
        table, size = torch.tensor(stage.table), (stage.height, stage.width)
        return Call(lambda x: augment_reference.augment(stage.plan, table, x, None, None, uniforms, size))

    def mixer(name: str, *settings: Any) -> Callable[..., Any]:
        """Mixing an identity matrix in plain torch shows each image's weight in each pixel."""
        eye = torch.eye(len(like), device=like.device)
        torch.manual_seed(_SEED)
        with route.backend("torch"):
            mixed = getattr(FASTREG, name)(*settings)(eye[..., None, None].repeat(1, 1, *like.shape[2:]), eye)
        weights, targets = (tensor.cpu().double() for tensor in mixed)
        return lambda x, _: (torch.einsum("nmhw,mchw->nchw", weights, x), targets)

    noises = {name: partial(noise, name) for name in stream.NOISES}
    mixers = {name: partial(mixer, name) for name in ("MixUp", "CutMix")}
    return library(STOCK, **noises, **mixers, Attention=attention, ImageAugment=augment)


def _values(like: Tensor) -> Tensor:
    return 3 * torch.randn_like(like) + 1 if like.is_floating_point() else torch.randint_like(like, 256)


def largest_error(case: Case, device: torch.device) -> float:
    """The largest error in any output, gradient or buffer, relative to that tensor's largest value. It is NaN if any of
    them has a NaN. This reseeds torch.
    """
    torch.manual_seed(0)
    module = make_module(case, FASTREG, device)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.log_normal_(0, 1) if name.endswith("running_var") else tensor.normal_()
    trial = Trial(case, module, make_inputs(case, device, _values))
    expected = trial.exact(_exact_library(trial.inputs[0].detach()), "cpu")
    torch.manual_seed(_SEED)
    errors = [
        (found.cpu().double() - wanted.double()).abs().max() / (wanted.double().abs().max() or 1)
        for what, tensors in trial.results().items()
        for found, wanted in zip(tensors, expected[what], strict=True)
    ]
    return float(torch.stack(errors).max())


def _devices() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="TEXT", help="only the checks whose name contains one of these")
    parser.add_argument("--device", nargs="+", choices=_devices(), default=_devices(), help="(default: all of them)")
    timing = "time the kernels if they pass (default: on a GPU, unless checks are named)"
    parser.add_argument("--speed", action=argparse.BooleanOptionalAction, help=timing)


def _passes(name: str, device: torch.device) -> bool:
    try:
        error, allowed = largest_error(CHECKS[name], device), limit(CHECKS[name])
        passed, detail = error <= allowed, f"error {error:.1e}, limit {allowed:.1e}"
    except Exception as failure:  # a kernel that does not compile here must not hide the others
        passed, detail = False, f"{type(failure).__name__}: {failure}"
    print(f"  {'ok' if passed else 'FAILED':6}  {name:{max(map(len, CHECKS))}}  {detail}", flush=True)
    return passed


def _print_speeds(device: torch.device) -> None:
    print(f"{device}: a training step of each family's kernels in bfloat16, against a copy and against stock torch")
    width = max(len(case.entry.title) for case in speed.FAMILIES)
    for case in speed.FAMILIES:
        print(f"  {case.entry.title.replace('→', '>'):{width}}  {speed.figures(case, device)}", flush=True)


def run(arguments: argparse.Namespace) -> int:
    names = [name for name in CHECKS if any(text in name for text in arguments.names or [""])]
    if not names:
        print(f"fastreg check: no check has such a name; they are: {'; '.join(CHECKS)}", file=sys.stderr)
        return 2
    print(*map(" ".join, machine.versions().items()), platform.platform(terse=True), platform.machine(), sep=", ")
    for loss in internals.lost():
        print(f"  slow    {loss}")
    results: list[bool] = []
    to_time = {}
    for device in map(torch.device, arguments.device):
        backend, reason = route.for_device(route.requested, device)
        model = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
        print(f"{device} ({model}): {backend}" + (f", as {reason}; no kernel to check" if reason else ""), flush=True)
        if reason:
            continue
        if backend == "triton" and (warning := route.kernels(backend, "support").slow_launches()):
            print(f"  slow    {warning}")
        with route.backend(backend):
            chosen = [name for name in names if device.type == "cpu" or not CHECKS[name].entry.cpu_only]
            passed = [_passes(name, device) for name in chosen]
        results += passed
        wanted = device.type == "cuda" and not arguments.names if arguments.speed is None else arguments.speed
        if wanted and all(passed):
            to_time[device] = backend
    print(f"{sum(results)} of {len(results)} checks passed")
    for device, backend in to_time.items():
        with route.backend(backend):
            _print_speeds(device)
    return 0 if results and all(results) else 1
