"""Graphs, streams, devices and huge tensors. Only a GPU can show these."""

import copy

import pytest
import torch

import fastreg
from fastreg import nn
from fastreg.bench.timer import graphed
from tests.support import assert_matches, needs_gpu

pytestmark = needs_gpu


def block(device):
    layers = nn.BatchNorm2d(8, momentum=None), nn.ReLU(), nn.Dropout(0.5), nn.MaxPool2d(2)
    return nn.Sequential(*layers).to(device)


def step(model, x):
    y = model(x)
    return y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], y.detach())


def seeded_step(model, x):
    torch.manual_seed(1)
    return step(model, x)


def images(device, batch=64):
    return torch.randn(batch, 8, 12, 12, device=device).requires_grad_()


def assert_identical(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


def test_each_graph_replay_draws_a_fresh_mask_and_counts_a_batch(device):
    model, x, outputs = torch.nn.Sequential(block(device), nn.Dropout(0.5)), images(device), []

    def run():
        outputs[:] = step(model, x)

    replay = graphed(run)
    counter, masks = model[0][0].num_batches_tracked, []
    before = int(counter)
    for _ in range(2):
        replay()
        masks.append(outputs[0] != 0)
    assert not torch.equal(*masks)
    assert int(counter) == before + 2
    assert_matches(model[0][0].running_mean, x.double().mean((0, 2, 3)), scale=1)


def test_a_side_stream_orders_the_kernels_after_its_own_work(device):
    model, x, module = block(device), images(device), torch.get_device_module(device)
    expected, stream = seeded_step(model, x), module.Stream()
    late, busy = torch.zeros_like(x), torch.ones(8192, 8192, device=device)
    module.synchronize()
    with module.stream(stream):
        busy @ busy  # a kernel on any other stream would start before the copy
        actual = seeded_step(model, late.copy_(x.detach()).requires_grad_())
    module.synchronize()
    assert_identical(actual, expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_are_the_same_on_every_run(device, layout):
    model, x = block(device), images(device, 8192).contiguous(memory_format=layout)
    expected = seeded_step(model, x)
    for _ in range(20):
        assert_identical(seeded_step(model, x), expected)


def test_a_step_never_waits_for_the_device(device):
    model, x = block(device), images(device)
    step(model, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = step(model, x)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.isfinite().all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_tensor_on_another_device_runs_there(device):
    model, x = nn.BatchNorm2d(8).to("cuda:1"), images("cuda:1")
    with fastreg.backend("torch"):
        expected = step(copy.deepcopy(model).double(), x.detach().double().requires_grad_())
    y = step(model, x)[0]
    assert y.device == x.device
    assert_matches(y, expected[0])


def needs_memory(test):
    small = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory < 32e9
    return pytest.mark.skipif(small, reason="needs 32 GB of GPU memory")(test)


@needs_memory
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("pool", [[], [nn.MaxPool2d(2)]])
def test_a_norm_past_2_31_elements(device, layout, pool):
    """Copies of a small batch have its statistics, so the last copy must come out as it does."""
    small = images("cpu", 2).detach().to(device, torch.float16).contiguous(memory_format=layout)
    copies = 2**31 // small.numel() + 2
    x = torch.empty(copies * 2, *small.shape[1:], dtype=small.dtype, device=device, memory_format=layout)
    x.unflatten(0, (copies, 2)).copy_(small)
    model = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), *pool).to(device)
    y, grad_x, *_ = step(model, x.requires_grad_())
    expected_y, expected_grad, *_ = step(model, small.requires_grad_())
    assert_matches(y[-2:], expected_y)
    assert_matches(grad_x[-2:], expected_grad, scale=float(expected_y.max()))


@needs_memory
def test_dropout_past_2_32_elements(device):
    length = 2**32
    y = nn.Dropout(0.5, inplace=True)(torch.ones(length + 4099, dtype=torch.float16, device=device))
    tail = y[length:]
    assert tail.unique().tolist() == [0, 2]
    assert abs(float(tail.float().mean()) - 1) < 0.1
    assert not torch.equal(tail, y[: len(tail)])  # as it would if positions wrapped around
