import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg import nn
from fastreg.ops import route
from fastreg.ops.call import Call
from fastreg.ops.chain import Chain
from fastreg.ops.dropout import Noise, Noised, perturb_op
from fastreg.tools.watchers import Watch


def test_blocks_nest_and_restore_after_an_error():
    with fastreg.backend("numba"):
        with pytest.raises(KeyError), fastreg.backend("torch"):
            assert route.requested == "torch"
            raise KeyError
        assert route.requested == "numba"


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="must be one of"), fastreg.backend("cuda"):
        pass


def test_the_torch_backend_gives_torchs_own_mask():
    masks = []
    for layer in (nn.Dropout(), torch.nn.Dropout()):
        torch.manual_seed(0)
        with fastreg.backend("torch"):
            masks.append(layer(torch.ones(100)))
    assert torch.equal(*masks)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(3, device="meta")])
def test_a_forced_backend_does_not_fall_back(layer):
    x = torch.ones(2, 3, device="meta")
    with fastreg.backend("auto"):
        assert layer(x).is_meta
    with fastreg.backend("numba"), pytest.raises(fastreg.BackendError, match="meta"):
        layer(x)


def test_only_small_gpu_tensors_go_to_torch_and_only_unforced(monkeypatch):
    monkeypatch.setattr(route.kernels("triton", "support"), "obstacle", lambda device: None)

    def plan(size, backend):
        with FakeTensorMode():
            return perturb_op.bound_call(
                Call(Noise("dropout", 0.5), backend), Noised(torch.empty(size // 4, device="cuda"))
            )

    pytest.importorskip("triton")
    limit = 40 * 10**6
    found = [plan(*each).backend for each in ((limit - 4, "auto"), (limit, "auto"), (4, "triton"))]
    assert found == ["torch", "triton", "triton"]


@pytest.mark.parametrize("megabytes", [1, 20, 42, 100])
def test_on_a_gpu_a_fused_layer_draws_where_the_lone_one_does(megabytes):
    with FakeTensorMode():
        x = torch.empty(megabytes, 10, 100, 250, device="cuda")
    for chain in (Chain(norm="batch", noise="dropout"), Chain(norm="batch", masked=True, noise="dropout")):
        assert all(route.for_chain(x, chain, shared) == route.for_noise(x) for shared in (False, True))
    assert (route.for_noise(x) is None) == (megabytes > 20)
    assert (route.for_shared_mask(x, 2, "dropout") is None) == (megabytes > 42)
    assert route.for_chain(x, Chain(norm="batch", masked=True), False) is None


@pytest.mark.parametrize(
    ("chain", "megabytes"),
    [(Chain(norm="batch"), 22.5), (Chain(norm="batch", post="relu"), 13.9), (Chain("", "batch", True, "relu"), 11.3)],
)
def test_a_longer_chain_gets_its_kernel_from_a_smaller_size_and_under_cuda_graphs_from_any(chain, megabytes):
    import torch._inductor.config

    with FakeTensorMode():
        tiny, below, above = (
            torch.empty(int(size * 250_000), device="cuda") for size in (0.1, megabytes - 0.2, megabytes)
        )
    assert route.for_chain(below, chain, False).backend == "torch" and route.for_chain(above, chain, False) is None
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        assert route.for_chain(tiny, chain, False) is route.for_noise(tiny) is None


def test_a_launch_bound_chain_is_torchs_own_layers(monkeypatch):
    for rule in ("for_chain", "for_noise"):
        monkeypatch.setattr(route, rule, lambda *_: route.Route("torch", "it is small"))
    x, outputs = torch.randn(4, 3, 5, 5), []
    for names in (nn, torch.nn):
        torch.manual_seed(0)
        with fastreg.backend("auto"):
            outputs.append(names.Sequential(names.BatchNorm2d(3), names.ReLU(), names.Dropout())(x))
    assert torch.equal(*outputs)


def test_the_environment_sets_the_default():
    script = "from fastreg.ops import route; print(route.requested)"
    environment = os.environ | {"FASTREG_BACKEND": "torch", "PYTHONPATH": "kernels"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment)
    assert output.strip() == b"torch"


def test_small_gpu_tensors_get_torchs_own_results(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    x, results = torch.randn(4, 3, 5, 5), []
    for names in (nn, torch.nn):
        torch.manual_seed(0)
        layers = names.BatchNorm2d(3), names.ReLU(), names.Dropout(), names.LayerNorm(5), names.RMSNorm(5)
        with fastreg.backend("auto"):
            results.append(names.Sequential(*layers)(x))
    assert torch.equal(*results)


def attention(x):
    return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("backends", [("torch", "auto"), ("auto", "torch")])
@pytest.mark.parametrize("layer", [nn.Dropout(), nn.GaussianNoise(1), nn.Dropout2d(), attention])
def test_a_checkpoint_is_not_recomputed_with_another_backends_numbers(layer, backends, reentrant):
    x = torch.randn(2, 3, 8, 8, requires_grad=True)

    def gradient(forward, backward, checkpointed=True):
        torch.manual_seed(0)
        x.grad, function = None, lambda x: layer(x).sin()
        with fastreg.backend(forward):
            y = checkpoint(function, x, use_reentrant=reentrant) if checkpointed else function(x)
        with fastreg.backend(backward):
            y.sum().backward()
        return x.grad

    with pytest.raises(RuntimeError, match="inside the same fastreg.backend block"):
        gradient(*backends)
    assert torch.equal(gradient(backends[0], backends[0]), gradient(backends[0], backends[0], checkpointed=False))


def arithmetic(model, x):
    """What ran each op of a forward pass by default, and its result."""
    seen = []
    with fastreg.backend("auto"), Watch(seen.append).on():
        return model(x), [each.backend for each in seen]


@pytest.mark.parametrize(
    ("layer", "x", "expected"),
    [
        (lambda: nn.LayerNorm(32), lambda: torch.randn(4, 32), "numba"),
        (lambda: nn.GroupNorm(2, 4), lambda: torch.randn(2, 4, 7, 9), "torch"),
        (lambda: nn.GroupNorm(2, 4), lambda: torch.randn(2, 4, 8, 8), "numba"),
        (lambda: nn.GroupNorm(2, 4), lambda: torch.randn(2, 16, 16, 4).movedim(-1, 1), "numba"),
        (lambda: nn.GroupNorm(2, 4), lambda: torch.randn(2, 16, 16, 8)[..., ::2].movedim(-1, 1), "numba"),
    ],
)
def test_a_lone_norm_gives_the_same_bits_whether_or_not_it_is_watched(layer, x, expected):
    layer, x = layer(), x()
    planned, backends = arithmetic(layer, x)
    with fastreg.backend("auto"):
        direct = layer(x)
    assert backends == [expected]
    assert ("Native" in direct.grad_fn.name()) == (expected == "torch")
    assert torch.equal(direct, planned) and direct.stride() == planned.stride()


@pytest.mark.parametrize(
    ("layers", "shape", "fused"),
    [
        (lambda: (nn.GroupNorm(1, 63), nn.SiLU(), nn.Dropout()), (9, 63), False),
        (lambda: (nn.GroupNorm(1, 64), nn.SiLU(), nn.Dropout()), (9, 64), True),
    ],
)
def test_chains_on_tiny_maps_run_apart_and_keep_their_numbers(layers, shape, fused):
    model, x = nn.Sequential(*layers()), torch.randn(shape)
    torch.manual_seed(0)
    y, _ = arithmetic(model, x)
    torch.manual_seed(0)
    with fastreg.backend("numba"):
        torch.testing.assert_close(y, model(x))
    assert ("Chain" in y.grad_fn.name()) == fused
