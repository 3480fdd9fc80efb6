"""fastreg.nn in place of torch.nn: names, imports and type tests."""

import abc
import copy
import importlib
import inspect
import pickle

import pytest
import torch

import fastreg
from fastreg import nn
from fastreg.nn.standin import is_stand_in

STAND_INS = [name for name, kind in vars(nn).items() if isinstance(kind, type) and hasattr(torch.nn, name)]


@pytest.mark.parametrize("module", ["nn", "nn.functional"])
def test_a_star_import_gives_all_of_torchs_names_and_ours(module):
    ours, theirs = {}, {}
    exec(f"from fastreg.{module} import *", ours)
    exec(f"from torch.{module} import *", theirs)
    added = {name for name in ours if name not in theirs}
    assert ours.keys() >= theirs.keys() and added & {"GaussianNoise", "gaussian_noise"}
    replaced = {name for name in theirs if ours[name] is not theirs[name]} - {"functional"}
    assert replaced & {"BatchNorm2d", "batch_norm"}
    for name in replaced - {"scaled_dot_product_attention"}:  # torch's is built in, and has no signature
        signatures = [inspect.signature(space[name]).parameters.values() for space in (ours, theirs)]
        kept = [(p.name, p.default) for p in signatures[0] if (p.name, p.kind) != ("generator", p.KEYWORD_ONLY)]
        assert kept == [(p.name, p.default) for p in signatures[1]]


def test_private_and_unknown_names():
    assert nn.functional._pair is torch.nn.functional._pair
    assert "Conv2d" in dir(nn) and not hasattr(nn, "Conv4d")


@pytest.mark.parametrize("name", ["init", "utils", "modules", "parallel"])
def test_submodules_are_torchs_own_attributes_and_no_second_copy_is_imported(name):
    assert getattr(nn, name) is getattr(torch.nn, name)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"fastreg.nn.{name}")


@pytest.mark.parametrize("name", STAND_INS)
def test_type_tests_find_both_classes_and_no_others(name):
    ours, stock = getattr(nn, name), getattr(torch.nn, name)
    subclass = type(name, (ours, abc.ABC), {})
    arguments = () if name == "Sequential" else (2, 2) if "Transformer" in name or "Attention" in name else (1,)
    arguments *= 1 + (name == "GroupNorm")
    layers = [kind(*arguments) for kind in (ours, stock, subclass)]
    subclassed = name != "SyncBatchNorm"  # DistributedDataParallel refuses torch's on a CPU
    assert (stock in ours.__mro__[1:]) == subclassed and is_stand_in(ours) and not is_stand_in(subclass)
    for kind in (ours, stock):
        found = [isinstance(layer, kind) and issubclass(type(layer), kind) for layer in layers]
        assert found == [subclassed or kind is ours, True, subclassed or kind is ours]
        assert not isinstance(nn.ReLU(), kind)
    assert len({ours, stock}) == 2 and ours == ours and ours != subclass
    for comparison in (lambda: ours == stock, lambda: stock != ours, lambda: stock in (nn.ReLU, ours)):
        with pytest.raises(TypeError, match="Test with isinstance"):
            comparison()
    assert [isinstance(layer, subclass) for layer in layers] == [False, False, True]
    assert [other for other in STAND_INS if isinstance(layers[1], getattr(nn, other))] == [name]
    for duplicate in (copy.deepcopy(layers[:2]), pickle.loads(pickle.dumps(layers[:2]))):
        assert type(duplicate[0]) is ours and type(duplicate[1]) is stock


def test_a_sequential_with_a_metaclass_of_its_own_converts():
    class Registered(type):
        pass

    class Block(torch.nn.Sequential, metaclass=Registered):
        pass

    block = fastreg.convert(Block())
    assert block.forward.__func__ is nn.Sequential.forward and type(block) is Block
