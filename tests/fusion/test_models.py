"""Whole torchvision and timm models against stock in float64."""

import collections
import copy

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
        (mobilenet, {"norm relu6": 7, "norm": 3}, {"norm relu6": 7, "norm add": 2, "norm": 1}),
        (densenet, {"norm relu pool": 1, "norm relu": 1, "norm": 9}, {"norm relu pool": 1, "norm relu": 10}),
        (efficientnet, {}, {"norm relu6": 7, "norm add": 2, "norm": 1}),
    ],
)
def test_converted_and_compiled_models_match_stock(build, converted, chains, launched):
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
