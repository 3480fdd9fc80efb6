"""A model that is edited between calls gives what a fresh copy of it gives, which has kept nothing."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastreg
from fastreg.ops import memo

pytestmark = pytest.mark.filterwarnings("ignore")


def doubled(layer, inputs, output):
    return 2 * output


def new_layer(draw, names):
    layers = [
        lambda: names.BatchNorm2d(4, momentum=draw.choice([0.1, None])),
        lambda: names.BatchNorm2d(4),
        lambda: names.ReLU(),
        lambda: names.LeakyReLU(0.2),
        lambda: names.Dropout(0.3),
        lambda: names.Conv2d(4, 4, 1),
        lambda: names.Conv2d(4, 4, 3, padding=1, groups=4),
        lambda: names.MaxPool2d(3, 1, [1, 1]),
        lambda: names.Softsign(),
        lambda: names.Sequential(names.BatchNorm2d(4), names.ReLU()),
    ]
    return fastreg.convert(draw.choice(layers)().double())


def edit(draw, model, names):
    """One change to one layer, or to the Sequential that holds it."""
    parent = draw.choice([each for each in model.modules() if isinstance(each, torch.nn.Sequential) and len(each)])
    index = draw.randrange(len(parent))
    layer = parent[index]
    edits = [
        lambda: layer.train(not layer.training),
        lambda: model.train(draw.random() < 0.7),
        lambda: layer.register_forward_hook(doubled),
        lambda: layer._forward_hooks.clear(),
        lambda: parent.__setitem__(index, new_layer(draw, names)),
        lambda: parent.insert(index, new_layer(draw, names)),
        lambda: parent.append(new_layer(draw, names)),
        lambda: len(parent) > 1 and parent.__delitem__(index),
        lambda: model.float().double(),
        lambda: model.to(memory_format=draw.choice([torch.channels_last, torch.contiguous_format])),
        lambda: fastreg.revert(layer),
        lambda: fastreg.convert(model),
        lambda: layer.requires_grad_(draw.random() < 0.5),
    ]
    for name, values in {"p": [0, 0.1, 0.6], "negative_slope": [0.1, 0.5], "momentum": [0.5, None]}.items():
        edits += [lambda name=name, values=values: setattr(layer, name, draw.choice(values))] * 6 * hasattr(layer, name)
    if hasattr(layer, "running_mean"):
        edits += [
            lambda: setattr(layer, "eps", 2 * layer.eps),
            lambda: setattr(layer, "weight", torch.nn.Parameter(torch.randn(4).double())),
            lambda: setattr(layer.bias, "data", torch.randn(8).double()[::2]),
            lambda: setattr(layer, "running_mean", torch.randn(4).double()),
            lambda: setattr(layer, "track_running_stats", not layer.track_running_stats),
        ] * 2
    draw.choice(edits)()


def step(model, x):
    torch.manual_seed(1)
    y = model(x)
    leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return y, torch.autograd.grad(y.sin().sum(), leaves), copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("seed", range(24))
def test_no_binding_goes_stale(seed):
    draw = random.Random(seed)
    names = draw.choice([torch.nn, fastreg.nn])
    model = fastreg.convert(names.Sequential(*[new_layer(draw, names) for _ in range(4)]))
    x = torch.randn(3, 4, 5, 5, dtype=torch.float64, requires_grad=True)
    with ThreadPoolExecutor(1) as thread:
        for _ in range(12):
            for _ in range(2):  # a call is kept from its second time
                step(model, x)
            if draw.random() < 0.15:
                model = draw.choice([copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])(model)
            edit(draw, model, names)
            fresh = copy.deepcopy(model)
            found = thread.submit(step, model, x).result() if draw.random() < 0.3 else step(model, x)
            memo.forget()
            torch.testing.assert_close(found, step(fresh, x), rtol=1e-9, atol=1e-9)


def test_settings_that_change_in_place_are_followed():
    rate, size, x = torch.tensor(0.5), [2, 2], torch.ones(1, 1, 12, 12, dtype=torch.float64)
    dropping = fastreg.nn.Sequential(torch.nn.ReLU(), fastreg.nn.Dropout(rate))
    pooling = fastreg.nn.Sequential(torch.nn.ReLU(), torch.nn.MaxPool2d(size, 2))
    assert dropping(x).max() == 2 and pooling(x).shape[2] == 6
    rate.fill_(0.75)
    size[:] = 3, 3
    assert dropping(x).max() == 4 and pooling(x).shape[2] == 5


def test_threads_share_one_sequential():
    model = fastreg.nn.Sequential(torch.nn.BatchNorm2d(4), torch.nn.ReLU()).double().eval()
    inputs = [torch.randn(2, 4, 3, 3 + index % 3, dtype=torch.float64) for index in range(200)]
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(list(threads.map(model, inputs)), [model[0](x).relu() for x in inputs])
