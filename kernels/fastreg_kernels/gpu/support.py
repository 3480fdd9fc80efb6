"""Whether a device can run the Triton kernels. Importing this module cannot fail."""

import ctypes
import functools
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from fastreg_kernels.noise import terms
from fastreg_kernels.torch_internals import extension_file

_OLDEST_TRITON, _OLDEST_NVIDIA, _AMD = (3, 6), 80, ("gfx942",)
_RELAXED = 2  # cudaStreamCaptureModeRelaxed, and HIP's
# Dropout of 1 to 8 at a rate of 3/4. Philox's first block under the key 0 is 6627e8d5 e169c58d bc57ac4c 9b00dbd8, and
# an element is kept if its half word is c000 or more.
_RATE, _ANSWER = 0.75, [0, 8, 12, 16, 0, 0, 0, 32]


def _ignore_captures() -> None:
    """Let this thread allocate and wait while another captures a graph, which would otherwise be invalidated."""
    name = f"{'hip' if torch.version.hip else 'cuda'}ThreadExchangeStreamCaptureMode"
    if error := getattr(ctypes.CDLL(extension_file()), name)(ctypes.byref(ctypes.c_int(_RELAXED))):
        raise RuntimeError(f"{name} returned {error}")


def takes_host_tensors() -> bool:
    """Whether kernels accept CPU tensors. Only Triton's interpreter does: a GPU would fault on their addresses."""
    from fastreg_kernels.gpu import launch

    return launch.INTERPRETED


def _unsupported() -> str | None:
    import triton

    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than {'.'.join(map(str, _OLDEST_TRITON))}"
    if triton.knobs.runtime.interpret:
        return None
    target = triton.runtime.driver.active.get_current_target()  # the first use builds the driver, with a C compiler
    if target.backend == "cuda":
        return None if target.arch >= _OLDEST_NVIDIA else f"sm_{target.arch} is older than sm_{_OLDEST_NVIDIA}"
    return None if target.arch in _AMD else f"{target.arch} is not {' or '.join(_AMD)}"


def _describe(error: Exception) -> str:
    return f"Triton cannot run a kernel ({type(error).__name__}: {error})"


def _dropout_failure(device: torch.device) -> str | None:
    """Runs a small dropout twice, because a repeated launch takes a shorter way than the first."""
    from fastreg_kernels.gpu import dropout

    x = torch.arange(1, len(_ANSWER) + 1, dtype=torch.float32, device=device)
    outputs, seed = x.new_full((2, len(x)), -1), x.new_zeros(1, dtype=torch.int64)
    try:
        launch = dropout.prepare("dropout", terms("dropout", _RATE), x)
        for y in outputs:
            launch(x, y, seed)
    except Exception as error:
        return _describe(error)
    found = outputs.to("cpu", non_blocking=True)
    if outputs.is_cuda:  # `torch.cuda.set_sync_debug_mode` would refuse any other wait
        torch.cuda.current_stream().record_event().synchronize()
    return next((f"a test kernel gave {y}, not {_ANSWER}" for y in found.tolist() if y != _ANSWER), None)


def _launch_failure(device: torch.device) -> str | None:
    """Falls back to Triton's ordinary launch if that works where the direct one does not."""
    from fastreg_kernels.gpu import launch

    failure = _dropout_failure(device)
    if failure and not launch.direct_launch_failure:
        launch.direct_launch_failure = failure
        if failure := _dropout_failure(device):
            launch.direct_launch_failure = None
    return failure


def _probe(device: torch.device, capturing: bool) -> str | None:
    if capturing:
        _ignore_captures()
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return _unsupported() or _launch_failure(device)


def slow_launches() -> str | None:
    """What to tell the user if a probe had to turn direct launches off. Call it only after one has passed."""
    from fastreg_kernels.gpu.launch import direct_launch_failure as cause

    return cause and f"fastreg's GPU launches are slower with this Triton, because its direct launch failed: {cause}"


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the device cannot run the kernels, or None if it can. It draws no random numbers.

    The probe runs in a thread of its own. Dispatch modes, fake tensors, tracers, Dynamo, memory pools and the current
    stream are all thread-local, so those of the caller neither see the probe nor change its answer.
    """
    try:
        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        with ThreadPoolExecutor(1) as thread:
            reason = thread.submit(_probe, device, capturing).result()
    except Exception as error:  # a missing compiler, header, library or cache folder: each has its own type
        return _describe(error)
    if not reason and (warning := slow_launches()):
        warnings.warn(warning, RuntimeWarning, stacklevel=1)  # from one place, so Python shows it once
    return reason
