"""What no kernel can serve runs through torch, with the kernels' results."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fastreg
from fastreg import nn
from tests.compat.subjects import (
    RANDOM,
    SHAPE,
    STEADY,
    assert_close,
    assert_equal,
    build,
    every_subject,
    maps,
    ramp,
    seeded,
    step,
)

FAMILY = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"]


def stateless(module):
    """As torch.func needs of stock layers too: the running statistics are copies made inside the transform."""

    def call(x):
        zero = x.sum().detach() * 0
        return functional_call(module, {name: b + zero.to(b.dtype) for name, b in module.named_buffers()}, x)

    return seeded(call)


def expected_step(module, x):
    with fastreg.backend("numba"):
        return step(module, x)


@every_subject
def test_grad_and_jacrev(name):
    module, x = build(name), maps()
    y, expected, *_ = expected_step(module, x)
    assert_close(grad(lambda x: (stateless(module)(x) * ramp(y)).sum())(x), expected)
    assert_close(torch.tensordot(ramp(y), jacrev(stateless(module))(x), 4), expected)


@every_subject
def test_forward_mode(name):
    module, x, tangent = build(name), maps(), maps().detach()
    y, pulled, *_ = expected_step(module, x)
    with forward_ad.dual_level():
        value, pushed = forward_ad.unpack_dual(seeded(module)(forward_ad.make_dual(x, tangent)))
    assert_close([value, (pushed * ramp(y)).sum()], [y, (pulled * tangent).sum()])


@pytest.mark.parametrize("name", STEADY)
def test_vmap(name):
    module, batches = build(name), maps(shape=(3, *SHAPE))
    assert_close(vmap(stateless(module))(batches), torch.stack([module(x) for x in batches]))


@pytest.mark.parametrize("name", [*RANDOM, "drop path"])
def test_vmap_honours_randomness(name):
    module = stateless(build(name) if name in RANDOM else nn.DropPath(0.5))
    twins = maps(shape=(16, *SHAPE[1:])).detach().expand(2, -1, -1, -1, -1)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(module)(twins)
    assert torch.equal(*vmap(module, randomness="same")(twins))
    assert not torch.equal(*vmap(module, randomness="different")(twins))


@every_subject
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_dispatch_tracer_misses_no_op(name, pre_dispatch):
    module, x = build(name), maps()
    graph = make_fx(module, pre_dispatch=pre_dispatch)(maps())
    assert_close(seeded(graph)(x), expected_step(module, x)[0])


class Tagged(torch.Tensor):
    pass


@every_subject
def test_subclasses_modes_and_meta_tensors(name):
    module, x = build(name), maps()
    expected = expected_step(module, x)
    tagged = seeded(module)(x.as_subclass(Tagged))
    assert type(tagged) is Tagged
    assert_close(tagged.as_subclass(torch.Tensor), expected[0])
    with FlopCounterMode(display=False):
        assert_close(step(module, x), expected)
    y, *_ = step(build(name, "meta"), x.to("meta"))
    assert y.is_meta and y.shape == expected[0].shape


@every_subject
def test_a_default_device_does_not_reach_the_kernels(device, name):
    module, x = build(name, device), maps(device)
    expected = step(module, x)
    with torch.device("meta"):
        assert_equal(step(module, x), expected)


def test_a_device_without_a_kernel():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    model, x = nn.Sequential(build("norm"), nn.ReLU()), maps().detach()
    y = copy.deepcopy(model).to("lazy")(x.to("lazy"))
    assert y.device.type == "lazy"
    assert_close(y.cpu(), model(x))
    assert set(nn.Dropout()(torch.ones(100, device="lazy")).cpu().tolist()) == {0, 2}


UNUSUAL = {
    "complex": lambda x: x.cfloat(),
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "integer": lambda x: x.long(),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "sparse": lambda x: x.to_sparse(),
    "mkldnn": lambda x: x.to_mkldnn(),
    "nested": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]]),
    "jagged": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged),
    "zero": lambda x: torch._efficientzerotensor(x.shape),
}


def values(x):
    return x.to_padded_tensor(0) if x.is_nested else x.to_dense().clone()


def outcome(layer, x):
    """The layer's values, or None if it refuses x."""
    try:
        y = seeded(layer)(x)
    except Exception:
        return None
    return values(y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_tensors_give_what_torch_gives(kind):
    """What torch refuses is refused too, except that Dropout3d takes some unbatched input that torch cannot reshape."""
    x = UNUSUAL[kind](torch.randn(SHAPE))
    for training in (True, False):
        for layer in [nn.BatchNorm2d(3), *(getattr(nn, name)() for name in FAMILY)]:
            stock = fastreg.revert(copy.deepcopy(layer.train(training)))
            expected, found = outcome(stock, x), outcome(layer, x)
            if kind in ("negated", "zero") and not isinstance(layer, nn.BatchNorm2d):
                assert_equal(found, outcome(layer, torch.empty(SHAPE).copy_(x)))  # with the kernel's mask
            elif expected is not None:
                assert found is not None and found.tolist() == expected.tolist(), layer
            elif found is not None:
                assert isinstance(layer, nn.Dropout3d), layer
                for channel, given in zip(found, values(x), strict=True):
                    assert any(torch.equal(channel, given * factor) for factor in ((0, 2) if training else (1,)))
