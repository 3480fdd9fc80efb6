"""Nothing that a program does to its tensors or threads makes a kernel crash or leaves the process changed."""

import threading

import pytest
import torch

import fastreg
from fastreg import nn
from tests.compat.processes import finish, start

CRASHES = """
import itertools, pytest, torch, fastreg
from fastreg import nn

def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor

def shortened(tensor):
    tensor.untyped_storage().resize_(8)

def replaced(make):
    return lambda tensor: setattr(tensor, "data", make(tensor.data))

EDITS = [freed, shortened, *map(replaced, (lambda t: t.new_ones(1), lambda t: t.new_empty(0), torch.Tensor.half))]
for name, edit, warm in itertools.product(("x", "weight", "bias"), EDITS, (False, True)):
    layer, x = nn.BatchNorm1d(4096), torch.randn(8, 4096, requires_grad=True)
    for _ in range(3 * warm):
        layer(x).sum().backward()
    loss = layer(x).square().sum()
    edit(x if name == "x" else getattr(layer, name))
    with pytest.raises(RuntimeError, match=name):
        loss.backward()

layers = [nn.BatchNorm1d(4096), nn.Dropout(), nn.DropPath(0.5), lambda x: fastreg.penalty(x, 1)]
layers += [lambda x: fastreg.proximal_l1(x, 1, 1), lambda x: nn.DropBlock2d(0.1, 2)(x[None, None])]
for layer, edit in itertools.product(layers, (freed, shortened)):
    for _ in range(3):
        layer(torch.ones(9, 4096)[1:])
    x = torch.ones(9, 4096)[1:]
    edit(x)
    with pytest.raises(RuntimeError, match="storage"):
        layer(x)
"""


def test_tensors_that_change_or_lose_their_memory_are_refused():
    finish(start("-c", CRASHES))


def test_backend_blocks_that_overlap_in_two_threads():
    entered, left = threading.Event(), threading.Event()

    def other():
        with fastreg.backend("torch"):
            entered.set()
            left.wait()

    thread = threading.Thread(target=other)
    with fastreg.backend("torch"):
        thread.start()
        entered.wait()
    left.set()
    thread.join()
    assert "Mul" not in nn.Dropout()(torch.ones(10_000, requires_grad=True)).grad_fn.name()


def test_an_ambiguous_layout_is_read_as_torch_reads_it():
    x = torch.randn(60).as_strided((5, 4, 1, 3), (12, 1, 4, 4))
    assert nn.BatchNorm2d(4)(x).stride() == torch.nn.BatchNorm2d(4)(x).stride()


@pytest.mark.parametrize("names", [nn, torch.nn])
def test_a_pickled_layer_loads_safely_once_its_class_is_allowed(names, tmp_path):
    torch.save(names.BatchNorm1d(2), tmp_path / "layer.pt")
    with torch.serialization.safe_globals([names.BatchNorm1d]):
        assert type(torch.load(tmp_path / "layer.pt")) is names.BatchNorm1d
    with pytest.raises(Exception, match="not an allowed global"):
        torch.load(tmp_path / "layer.pt")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("qat", [True, False])
def test_quantization_finds_the_blocks_of_a_converted_model(qat):
    from torch.ao import quantization

    def quantized(convert):
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU()).train(qat)
        fuse = quantization.fuse_modules_qat if qat else quantization.fuse_modules
        model = convert(fuse(model, [["0", "1", "2"]]))
        model.qconfig = quantization.get_default_qat_qconfig() if qat else quantization.default_qconfig
        model = quantization.prepare_qat(model) if qat else quantization.convert(quantization.prepare(model))
        return type(model[0])

    assert quantized(fastreg.convert) is quantized(lambda model: model)


@pytest.mark.filterwarnings("ignore")
def test_torchvision_fuses_a_converted_model():
    models = pytest.importorskip("torchvision.models.quantization")
    model = fastreg.convert(models.mobilenet_v2())
    model.fuse_model(is_qat=True)
    assert sum("intrinsic" in type(module).__module__ for module in model.modules()) == 52


WITHOUT_NUMBA = """
import os, warnings, torch
os.environ["NUMBA_DISABLE_JIT"] = "1"
from fastreg import nn

x = torch.randn(8, 3)
with warnings.catch_warnings(record=True, action="always") as caught:
    for _ in range(3):
        torch.testing.assert_close(nn.BatchNorm1d(3)(x), torch.nn.BatchNorm1d(3)(x))
        assert set(nn.Dropout()(torch.ones(99)).tolist()) == {0, 2}
assert len(caught) == 1 and "NUMBA_DISABLE_JIT is set" in str(caught[0].message)
"""


def test_without_numba_torch_runs_after_one_warning():
    finish(start("-c", WITHOUT_NUMBA))
