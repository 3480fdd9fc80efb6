import copy
import io
import pickle

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import fastreg
from tests.fusion.support import also_in_float32, assert_like_stock, maps, scramble

FAMILY = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"]


class Unit(nn.Sequential):
    """Like torchvision's Conv2dNormActivation: its own constructor, and torch's forward."""

    def __init__(self, width):
        super().__init__(nn.Conv2d(width, width, 1), nn.BatchNorm2d(width), nn.ReLU(True))
        self.width = width


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class AlwaysDrop(nn.Dropout):
    def forward(self, x):
        return nn.functional.dropout(x, self.p, True)


class TaggedNorm(nn.BatchNorm2d):
    pass


def network():
    return scramble(nn.Sequential(Unit(3), Residual(nn.BatchNorm2d(3), nn.ReLU()), TaggedNorm(3), AlwaysDrop()))


def classes(model):
    return [type(module) for module in model.modules()]


def test_convert_keeps_each_class_and_revert_leaves_no_trace():
    names = [*FAMILY, "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm", "InstanceNorm2d", "LayerNorm"]
    model = nn.ModuleList(getattr(nn, name)(1) for name in names)
    attributes = [dict(vars(layer)) for layer in model]
    assert fastreg.convert(model) is model
    for layer, name in zip(model, names, strict=True):
        assert type(layer) is getattr(nn, name) and isinstance(layer, getattr(fastreg.nn, name))
        assert layer.forward.__func__ is getattr(fastreg.nn, name).forward
    assert [vars(layer) for layer in fastreg.revert(model)] == attributes


@also_in_float32
def test_a_converted_model_keeps_its_objects_keys_and_subclasses(launched):
    model = network()
    stock, modules, text = copy.deepcopy(model), list(model.modules()), repr(model)
    converted = classes(fastreg.convert(model))
    assert list(model.modules()) == modules
    assert repr(model) == text
    assert converted == classes(stock)
    assert classes(fastreg.convert(model)) == converted
    assert_like_stock(model[:3], maps(), stock=stock[:3])
    assert launched == ["norm relu", "norm"]
    assert classes(fastreg.revert(model)) == classes(stock)


def _saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), _saved])
def test_copies_are_independent_and_still_fuse(duplicate, launched):
    model = fastreg.convert(scramble(nn.Sequential(Unit(3))))
    twin = duplicate(model)
    assert classes(twin) == classes(model)
    assert twin[0].width == 3
    assert_like_stock(twin, maps(), stock=fastreg.revert(copy.deepcopy(model)))
    assert launched == ["norm relu"]
    assert model[0][1].num_batches_tracked == 0
    assert type(fastreg.revert(twin)[0]) is Unit


def test_a_subclass_fuses_as_itself_also_when_replicated(launched):
    unit, x = fastreg.convert(scramble(Unit(3))).eval(), maps()
    assert type(unit) is Unit
    unit(x)
    replica = unit._replicate_for_data_parallel()
    replica[0] = nn.Identity()
    torch.testing.assert_close(replica(x), unit[1](x).relu())
    assert launched == ["norm relu", "norm relu", "norm"]
    assert vars(fastreg.revert(fastreg.convert(Unit(3)))).keys() == vars(Unit(3)).keys()


@pytest.mark.parametrize("duplicate", [copy.copy, lambda layer: layer._replicate_for_data_parallel()])
def test_a_shallow_copy_follows_its_own_mode(duplicate):
    layer, x = fastreg.convert(nn.Dropout()), maps()
    twin = duplicate(layer).eval()
    assert twin(x) is x and layer(x) is not x and twin.forward.__func__ is layer.forward.__func__


STEPS = ["convert", "hook", "unhook", "revert", "copy"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(STEPS), max_size=6), st.sampled_from([nn, fastreg.nn]))
@example(["convert", "hook", "revert", "unhook"], nn)
@example(["hook", "convert"], nn)
@example(["hook", "revert", "convert"], fastreg.nn)
def test_accelerates_hooks_come_and_go_in_any_order(steps, names):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model = names.Sequential(names.BatchNorm2d(3), names.ReLU(), names.Dropout())
    converted, hooked = names is not nn, False
    for step in steps:
        if step == "copy":
            model = copy.deepcopy(model)
        elif step in ("convert", "revert"):
            converted = getattr(fastreg, step)(model) and step == "convert"
        else:
            hooked = step == "hook"
            for layer in (model, model[2]):
                hooks.add_hook_to_module(layer, Doubling()) if hooked else hooks.remove_hook_from_module(layer)
    x, results = maps(), []
    expected = (fastreg.nn if converted else nn).Dropout()
    for forward in (model, lambda x: expected(nn.BatchNorm2d(3)(x).relu()) * (4 if hooked else 1)):
        torch.manual_seed(0)
        results.append(forward(x))
    torch.testing.assert_close(*results)


def test_a_wrapper_class_put_on_a_converted_layer_survives_a_copy():
    unit = fastreg.convert(Unit(3))
    unit.__class__ = type("Sharded", (type(unit),), {})
    assert type(copy.deepcopy(unit)) is type(unit)


def test_an_earlier_optimizer_keeps_working():
    model, x = scramble(Unit(3)), maps()
    stock = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, stock)]
    for _ in range(2):
        for each, optimizer in zip((model, stock), optimizers, strict=True):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
        fastreg.convert(model)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("function", [fastreg.convert, fastreg.revert, fastreg.explain, fastreg.compare])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match="expected a torch.nn.Module, but got OrderedDict"):
        function(Unit(3).state_dict())
