"""Whole torchvision and timm models against stock in float64."""

import collections
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import fastreg
from tests.fusion.support import assert_like_stock, compiled, maps, scramble

timm, models = pytest.importorskip("timm"), pytest.importorskip("torchvision.models")


def resnet():
    model = models.ResNet(models.resnet.BasicBlock, [2, 1, 1, 1], num_classes=4)
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, 4)
    return model


def mobilenet():
    return models.MobileNetV2(4, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2]])


def densenet():
    return models.DenseNet(4, (2, 2), 8, 2, drop_rate=0.2, num_classes=4)


def efficientnet():
    """Its norms are BatchNormAct2d, a BatchNorm subclass that holds the activation."""
    blocks = timm.models.efficientnet.decode_arch_def([["ds_r1_k3_s1_e1_c8"], ["ir_r2_k3_s2_e2_c8_se0.25"]])
    return timm.models.EfficientNet(blocks, 4, 16, stem_size=8, act_layer=torch.nn.ReLU6)


def images():
    return maps((4, 3, 24, 24))


@pytest.mark.parametrize(
    ("build", "converted", "chains"),
    [
        (resnet, {"norm": 8}, {"norm relu pool": 1, "norm relu": 3, "norm add relu": 3, "norm": 1}),
        (mobilenet, {"norm relu6": 2, "norm": 3}, {"norm relu6": 2, "norm add": 2, "norm": 1}),
        (densenet, {"norm relu pool": 1, "norm relu": 1, "norm": 9}, {"norm relu pool": 1, "norm relu": 10}),
        (efficientnet, {"norm relu6": 7, "norm": 3}, {"norm relu6": 2, "norm add": 2, "norm": 1}),
    ],
)
def test_converted_and_compiled_models_match_stock(build, converted, chains, launched):
    """The norms that are missing from the counts are inside depthwise ops."""
    stock, x = scramble(build()), images()
    model = copy.deepcopy(stock)
    assert_like_stock(model, x, forward=compiled(model), tolerance=1e-8)
    assert collections.Counter(launched) == chains

    launched.clear()
    model = fastreg.convert(copy.deepcopy(stock))
    if build is densenet:  # its functional dropout stays torch's
        for each in (*model.modules(), *stock.modules()):
            each.drop_rate = 0
    assert_like_stock(model, x, stock=stock, tolerance=1e-8)
    assert collections.Counter(launched) == converted


def timm_resnet():
    model = timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 2), 4, channels=(8, 16), drop_path_rate=0.5)
    model.layer3 = model.layer4 = torch.nn.Identity()
    return model


def torchvision_efficientnet():
    return models.EfficientNet([models.efficientnet.MBConvConfig(1, 3, 1, 8, 8, 3)], 0, 0.9, 4, last_channel=8)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("build", "chain", "count"),
    [(timm_resnet, "norm path add relu", 2), (torchvision_efficientnet, "norm path add", 2)],
)
def test_drop_path_is_fused_and_keeps_the_models_own_decisions(build, chain, count, dynamic, matched):
    model = scramble(build())
    assert_like_stock(model, images(), forward=compiled(model, dynamic=dynamic))
    assert matched.count(chain) == count


def norm_act(**options):
    return scramble(timm.layers.BatchNormAct2d(3, **options))


@pytest.mark.parametrize(
    ("options", "chain"),
    [
        ({}, "norm relu"),
        ({"momentum": None, "affine": False}, "norm relu"),
        ({"track_running_stats": False}, "norm relu"),
        ({"apply_act": False}, "norm"),
        ({"act_layer": torch.nn.Softplus, "inplace": None}, "norm"),
        ({"drop_layer": torch.nn.Softsign}, "norm"),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_timms_norm_with_its_activation(options, chain, training, matched):
    stock = norm_act(**options).train(training)
    layer = fastreg.convert(copy.deepcopy(stock))
    assert type(layer) is type(stock)
    assert_like_stock(pickle.loads(pickle.dumps(layer)), maps(), stock=copy.deepcopy(stock))
    assert matched == [chain]
    assert vars(fastreg.revert(layer)).keys() == vars(stock).keys()


def test_timms_norm_under_hooks_compilers_and_timms_helpers(matched):
    model, x, seen = fastreg.convert(torch.nn.Sequential(norm_act())), maps(), []
    assert [entry.steps for entry in fastreg.explain(model, x).entries] == [("batch_norm", "relu")]
    matched.clear()
    assert_like_stock(model, x, forward=compiled(model))
    with model[0].act.register_forward_hook(lambda *args: seen.append(args)):
        model(x)
    assert (matched, len(seen)) == (["norm relu", "norm"], 1)
    with pytest.raises(AssertionError, match="expected 4D input"):
        model(x[0])
    expected = model.eval()(x)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), expected)
    torch.testing.assert_close(timm.layers.convert_sync_batchnorm(copy.deepcopy(model))(x), expected)
    torch.testing.assert_close(timm.layers.freeze_batch_norm_2d(model)(x), expected)


def test_converting_first_loses_no_fusion(launched):
    model = fastreg.convert(scramble(resnet()))
    assert_like_stock(model, images(), forward=compiled(model))
    assert collections.Counter(launched) == {"norm relu pool": 1, "norm relu": 3, "norm add relu": 3, "norm": 1}


@pytest.mark.parametrize("prepare", [fastreg.convert, compiled])
def test_training_follows_stocks_loss_curve(prepare, launched):
    stock = models.MobileNetV2(4, 0.25, [[1, 16, 2, 1]], dropout=0)
    x, labels, curves = images(), torch.arange(4), []
    for model in (prepare(copy.deepcopy(stock)), stock):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), []
        for _ in range(8):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
    assert "norm relu6" in launched
    assert curves[0] == pytest.approx(curves[1], rel=1e-7)
    assert curves[0][-1] < 0.8 * curves[0][0]
