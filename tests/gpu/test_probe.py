"""A GPU that cannot run the kernels is found out before any call depends on it."""

import ctypes
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fastreg
from benchmarks.native import ROOT
from fastreg import nn
from fastreg.ops import route
from fastreg_kernels.gpu import support
from tests.support import needs_gpu

pytest.importorskip("triton")

probe = support.obstacle.__wrapped__

# The interpreter has no driver, so these need another process. The stand-in compiles for real and launches nothing.
WITH_STAND_IN = """
import ctypes, warnings, torch, triton
from unittest import mock
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from benchmarks.gpu import offline
from fastreg_kernels.gpu import launch, support

def verdict():
    return support.obstacle.__wrapped__(torch.device("cpu"))

def no_compiler(_):
    raise RuntimeError("Failed to find C compiler")

def probe_with(accepts):
    # The launcher writes the right answer if it accepts the kind of launch.
    kinds = []

    def launcher(arguments):
        hook, _, y = arguments[offline.LAUNCHER_ARGUMENTS - 1 :][:3]
        kinds.append("ordinary" if torch.is_tensor(y) else "direct" if hook else "repeated")
        if accepts(kinds[-1]):
            answer = torch.tensor(support._ANSWER, dtype=torch.float32)
            ctypes.memmove(y.data_ptr() if torch.is_tensor(y) else y, answer.data_ptr(), answer.nbytes)

    with offline.standing_in("sm_90"), mock.patch.object(offline, "handed", mock.Mock(append=launcher)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            reason = verdict()
    launch.direct_launch_failure = None
    return reason, kinds, [str(each.message) for each in caught]

def changed_signature(kind):
    if kind == "repeated":
        raise TypeError("one more argument")
    return True

assert probe_with(lambda kind: True) == (None, ["direct", "repeated"], [])
for accepts, cause in ((changed_signature, "one more argument"), (lambda kind: kind != "repeated", "gave [-1.0")):
    reason, kinds, (warning,) = probe_with(accepts)
    assert reason is None and kinds == ["direct", "repeated", "ordinary", "ordinary"] and cause in warning
with offline.standing_in("sm_90"):
    assert verdict() and launch.direct_launch_failure is None  # a broken device does not slow the others

with offline.capture("sm_90") as launches:
    assert verdict().startswith("a test kernel gave [-1.0, ") and len(launches) == 4
    for target, cause in {("cuda", 75, 32): "sm_75 is older", ("hip", "gfx906", 64): "gfx906 is not"}.items():
        with mock.patch.object(driver.active, "get_current_target", lambda: GPUTarget(*target)):
            assert verdict().startswith(cause)
    with mock.patch.object(triton, "__version__", "3.5.1+git"):
        assert verdict() == "Triton 3.5.1+git is older than 3.6"
    assert len(launches) == 4
with mock.patch.object(type(driver), "active", property(no_compiler)):
    assert "RuntimeError: Failed to find C compiler" in verdict()
"""


def test_each_fault_is_named():
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WITH_STAND_IN], cwd=ROOT, env=environment, check=True)


def test_the_probe_passes_unseen_by_any_mode_and_draws_nothing(device):
    device, verdicts = torch.empty(0, device=device).device, []
    states = torch.get_rng_state(), *torch.cuda.get_rng_state_all()

    def probing(x):
        verdicts.append(probe(device))
        return x.sin()

    with FakeTensorMode(), torch.device("meta"), torch.inference_mode():
        probing(torch.ones(1))
    torch.func.vmap(probing)(torch.ones(2))
    for options in ({"tracing_mode": "symbolic"}, {"pre_dispatch": True}):
        assert len(make_fx(probing, **options)(torch.ones(2)).graph.nodes) == 3
    assert verdicts == [None] * 4
    assert all(map(torch.equal, states, (torch.get_rng_state(), *torch.cuda.get_rng_state_all())))


@pytest.fixture
def broken_gpu(monkeypatch):
    """The devices that were probed. Fake tensors stand for those of a GPU."""
    probed = []
    monkeypatch.setattr(support, "_probe", lambda device, _: probed.append(device) or "the cause")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for cached in (support.obstacle, route._warn_of):
        cached.cache_clear()
    yield probed
    support.obstacle.cache_clear()


def test_auto_warns_once_and_uses_torch_and_a_forced_backend_raises(broken_gpu):
    def traced():
        with FakeTensorMode():
            x = torch.empty(2**28, device="cuda")
        return make_fx(lambda x: nn.Dropout()(x), tracing_mode="fake")(x).code

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with fastreg.backend("triton"), pytest.raises(fastreg.BackendError, match="the cause"):
            traced()
        assert not [each for each in caught if "fastreg" in str(each.message)]
        with fastreg.backend("auto"):
            assert all("dropout" in code and "fastreg" not in code for code in (traced(), traced()))
    (message,) = [str(each.message) for each in caught if "fastreg" in str(each.message)]
    assert "cuda:0" in message and "the cause" in message
    assert broken_gpu == [torch.device("cuda", 0)]


def test_only_the_interpreter_gets_host_tensors(backend, monkeypatch):
    monkeypatch.setattr("fastreg_kernels.gpu.launch.INTERPRETED", False)
    with pytest.raises(fastreg.BackendError, match="no Triton kernel for cpu"):
        nn.Dropout()(torch.ones(4))


@pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build")
def test_torch_links_the_function_that_shields_a_capture():
    assert ctypes.CDLL(support.extension_file()).cudaThreadExchangeStreamCaptureMode


@needs_gpu
def test_a_probe_leaves_a_capture_whole_and_passes_where_waiting_is_an_error():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
        verdict = probe(x.device)
        y = y * 2
    graph.replay()
    assert verdict is None and y.tolist() == [4] * 4
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert probe(x.device) is None
    finally:
        torch.cuda.set_sync_debug_mode("default")
