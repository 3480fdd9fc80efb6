"""FX, export and ONNX give standard ops, and leave the model as it was."""

import copy

import pytest
import torch
from torch import fx

import fastreg
import fastreg.nn.functional as F
from fastreg import nn
from fastreg.fusion.convert import installed
from tests.compat.processes import finish, start
from tests.compat.subjects import assert_equal, norm, seeded

pytestmark = pytest.mark.filterwarnings("ignore")

NEW_LAYERS = [nn.GaussianNoise(1), nn.GaussianDropout(0.3), nn.DropPath(0.5), nn.DropBlock2d(0.3, 9)]


class Network(torch.nn.Module):
    def __init__(self, *extra):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 3, 1), norm(), nn.ReLU(True), nn.Dropout(0.3), nn.MaxPool2d(2))
        self.norm = norm(momentum=0.3)
        family = (nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
        self.noise = nn.Sequential(*(kind(0.2) for kind in family), *copy.deepcopy(extra))
        self.head = nn.Sequential(nn.Flatten(2), nn.Dropout1d(0.2), nn.BatchNorm1d(3))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.noise(F.relu(self.norm(x) + x)))


def images(batch=8):
    return torch.randn(batch, 3, 8, 8)


def whole_network():
    return Network(*NEW_LAYERS, nn.ActivityPenalty(l1=1))


def on_torch(model, x):
    with fastreg.backend("torch"):
        return seeded(model)(x)


def exported(model, strict=False):
    batch = ({0: torch.export.Dim("batch", min=2, max=2**20)},)
    return torch.export.export(model, (images(),), dynamic_shapes=batch, strict=strict)


CAPTURES = {
    "fx": fx.symbolic_trace,
    "export": lambda model: exported(model).module(),
    "strict export": lambda model: exported(model, strict=True).module(),
}


@pytest.mark.parametrize("how", CAPTURES)
@pytest.mark.parametrize("training", [True, False])
def test_a_capture_is_the_stock_models_and_changes_no_layer(how, training):
    model, x = Network().train(training), images(5)
    layers = [(id(layer), id(type(layer))) for layer in model.modules()]
    captured = CAPTURES[how](model)
    assert [(id(layer), id(type(layer))) for layer in model.modules()] == layers
    stock = fastreg.revert(copy.deepcopy(model))
    assert_equal(seeded(captured)(x), seeded(stock)(x))
    # Strict export leaves out the counters, which eval does not read.
    assert_equal(stock.state_dict() | captured.state_dict(), stock.state_dict())
    assert len(captured.state_dict()) >= len(stock.state_dict()) - 3 * (not training)


@pytest.mark.parametrize("how", CAPTURES)
@pytest.mark.parametrize("layer", NEW_LAYERS, ids=str)
def test_captured_noise_is_the_references(how, layer):
    model, x = torch.nn.Sequential(layer), images(5)
    assert_equal(seeded(CAPTURES[how](model))(x), on_torch(model, x))


@pytest.mark.parametrize("training", [True, False])
def test_modes_stay_live_under_fx(training):
    model, x = Network(*NEW_LAYERS).train(training), images()
    captured = fx.symbolic_trace(copy.deepcopy(model))
    assert_equal(seeded(captured.train())(x), on_torch(model.train(), x))
    state = torch.get_rng_state()
    y = captured.eval()(x)
    assert torch.equal(torch.get_rng_state(), state)
    assert_equal(y, on_torch(model.eval(), x))


def test_fx_on_a_layer_alone():
    traced, x = fx.symbolic_trace(nn.GaussianNoise(1)), images()
    assert not torch.equal(traced(x), x) and torch.equal(traced.eval()(x), x)


def test_fx_holds_stock_layers_that_share_state_and_hooks_with_the_model():
    model, calls = Network(), []
    model.norm.register_forward_hook(lambda layer, _, output: calls.append(type(output)))
    traced = fx.symbolic_trace(model)
    assert type(traced.norm) is torch.nn.BatchNorm2d
    assert traced.code == fx.symbolic_trace(fastreg.revert(copy.deepcopy(model))).code
    traced(images())
    assert calls == [torch.Tensor] and model.norm.num_batches_tracked == 1
    model.eval()
    assert not traced.norm.training
    fastreg.convert(traced).recompile()
    assert installed(traced.norm) is nn.BatchNorm2d.forward


@pytest.mark.parametrize("training", [True, False])
def test_fx_records_a_converted_model_as_it_does_the_stock_one(training):
    stock, x = fastreg.revert(Network()), images()
    model = fastreg.convert(copy.deepcopy(stock))
    traced = fx.symbolic_trace(model.train(not training)).train(training)
    assert traced.code == fx.symbolic_trace(stock).code
    torch.testing.assert_close(seeded(traced)(x), seeded(model.train(training))(x), rtol=1e-4, atol=1e-4)


def test_fx_leaves_the_inside_of_a_leaf_alone():
    class Both(Network):
        def forward(self, x):
            return self.stem(x), self.stem[1](x)

    class Tracer(fx.Tracer):
        def is_leaf_module(self, module, name):
            return name == "stem" or super().is_leaf_module(module, name)

    model = Both()
    fx.GraphModule(model, Tracer().trace(model))
    assert type(model.stem[1]) is nn.BatchNorm2d


def test_torchvisions_feature_extractor():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model, x = Network().eval(), images()
    stock = fastreg.revert(copy.deepcopy(model))
    assert extraction.get_graph_node_names(model) == extraction.get_graph_node_names(stock)
    assert_equal(extraction.create_feature_extractor(model, ["stem.1"])(x)["stem.1"], stock.stem[:2](x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripting_is_refused_until_the_model_is_reverted():
    converted = fastreg.convert(torch.nn.Sequential(torch.nn.BatchNorm2d(3)))
    ours = [nn.BatchNorm2d(3), nn.Sequential(), nn.GaussianNoise(1), nn.ActivityPenalty(), converted]
    for each in (*map(torch.nn.Sequential, ours), F.dropout, F.scaled_dot_product_attention):
        with pytest.raises(RuntimeError, match="use torch.export, or call fastreg.revert"):
            torch.jit.script(each)
    x = images()
    assert_equal(torch.jit.script(fastreg.revert(converted))(x), converted(x))


def test_augmentation_in_eval_is_exported():
    model, x = fastreg.augment.ImageAugment(30, output_size=6, mean=0.5, std=0.2).eval(), images(5)
    torch.testing.assert_close(CAPTURES["export"](torch.nn.Sequential(model))(x), on_torch(model, x))


def functional(x, mean, var):
    x = F.dropout2d(F.dropout(F.batch_norm(x, mean, var), 0.2), 0.2)
    x = F.drop_block2d(F.drop_path(F.gaussian_dropout(F.gaussian_noise(x, 0.1), 0.2), 0.2), 0.2, 3)
    return F.gelu(x) + F.activity_penalty(x, 0.1, 0.2)


def test_fx_records_functions():
    arguments = (images(), torch.randn(3), torch.ones(3))
    with fastreg.backend("torch"):
        expected = seeded(functional)(*arguments)
    assert_equal(seeded(fx.symbolic_trace(functional))(*arguments), expected)


def test_a_capture_in_training_does_not_lose_a_penalty_silently():
    model, x = nn.Sequential(nn.ActivityPenalty(l2=1)), images()
    traced = fx.symbolic_trace(model)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    on_torch(traced, x)
    torch.testing.assert_close(fastreg.activity_loss(traced), x.square().sum() / 8)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x, path = whole_network().eval(), images(3), str(tmp_path / "model.onnx")
    batch = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (images(),), path, input_names=["x"], dynamo=dynamo, **batch)
    (y,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), on_torch(model, x))


LOAD_WITHOUT_FASTREG = """
import os, sys, torch
sys.modules["fastreg"] = sys.modules["fastreg_kernels"] = None
os.chdir(sys.argv[1])
x, expected = torch.load("example")
for model in [torch.load("fx", weights_only=False), torch.export.load("export.pt2").module()]:
    torch.testing.assert_close(model(x), expected)
"""


def test_saved_captures_load_without_fastreg(tmp_path):
    model, x = whole_network().eval(), images()
    torch.save((x, on_torch(model, x)), tmp_path / "example")
    torch.save(fx.symbolic_trace(model), tmp_path / "fx")
    torch.export.save(exported(model), tmp_path / "export.pt2")
    finish(start("-c", LOAD_WITHOUT_FASTREG, tmp_path))


def test_fx_records_a_layer_that_is_called_by_keyword():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.MultiheadAttention(4, 2)

        def forward(self, x):
            return self.heads(query=x, key=x, value=x)

    assert type(torch.fx.symbolic_trace(Model()).heads) is torch.nn.MultiheadAttention
