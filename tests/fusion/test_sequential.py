import copy
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.modules import module as torch_module

import fastreg
from fastreg import nn
from tests.fusion.support import also_in_float32, assert_like_stock, compiled, maps, scramble, step


def conv():
    return nn.Conv2d(3, 3, 1)


def norm(**options):
    return scramble(nn.BatchNorm2d(3, **options))


def pool():
    return nn.MaxPool2d(2, ceil_mode=True)


def block():
    return nn.Sequential(conv(), norm(), nn.ReLU(True), pool())


@pytest.mark.parametrize(
    ("build", "chains"),
    [
        (lambda: [conv(), norm(), nn.ReLU(True), pool()], ["norm relu pool"]),
        (lambda: [conv(), nn.ReLU(True), norm(), pool()], ["relu norm pool"]),
        (lambda: [conv(), nn.ReLU(True), nn.Dropout(0.3), pool()], ["relu dropout pool"]),
        (lambda: [norm(momentum=None), nn.ReLU(), norm(), nn.ReLU()], ["norm relu", "norm relu"]),
        (lambda: [norm(), nn.Identity(), nn.Dropout(0), nn.ReLU()], ["norm relu"]),
        (lambda: [norm(), nn.ReLU(), nn.MaxPool2d(3, 1)], ["norm relu"]),
        (lambda: [nn.ReLU(True), norm(), nn.ReLU()], ["norm relu"]),
        (lambda: [*[norm(), nn.ReLU()] * 2], ["norm relu", "norm relu"]),
    ],
)
@also_in_float32
def test_runs_share_a_kernel_and_match_stock(build, chains, launched):
    assert_like_stock(nn.Sequential(*build()), maps((2, 3, 7, 5)))
    assert launched == chains


@pytest.mark.parametrize(
    ("build", "chains"),
    [
        (lambda: [nn.GELU(), norm(), nn.SiLU(), nn.AlphaDropout(0.1), pool()], ["gelu norm silu alpha_dropout pool"]),
        (lambda: [nn.GELU("tanh"), nn.GaussianDropout(0.2)], ["gelu_tanh gaussian_dropout"]),
        (lambda: [nn.ReLU6(), nn.GaussianNoise(0.2), nn.Dropout(), pool()], ["relu6 gaussian_noise", "dropout pool"]),
        (lambda: [nn.ReLU(), nn.Hardswish(), nn.MaxPool2d((3, 3), 2, 1)], ["hardswish pool"]),
        (lambda: [nn.LeakyReLU(0.3), norm(), nn.LeakyReLU(0.1, True)], ["leaky_relu norm leaky_relu"]),
        (lambda: [torch.nn.BatchNorm2d(3, affine=False), nn.ReLU()], ["norm relu"]),
        (lambda: [pool(), nn.ReLU(), nn.Softsign(), nn.Dropout(), nn.ReLU()], []),
        (lambda: [nn.Tanh(), norm(), nn.ELU(0.7), nn.Sigmoid(), nn.Dropout()], ["tanh norm elu", "sigmoid dropout"]),
        (lambda: [nn.Mish(), norm(), nn.Hardsigmoid()], ["mish norm hardsigmoid"]),
        (lambda: [nn.ReLU(), nn.MaxPool2d(2, 2, 1)], []),
        (lambda: [nn.ReLU(), nn.MaxPool2d((2, 3), 2)], []),
        (lambda: [nn.ReLU(), nn.MaxPool2d(2, dilation=2)], []),
        (lambda: [nn.ReLU(), nn.MaxPool2d(3)], []),
        (lambda: [nn.Identity(), nn.Dropout(0), nn.ReLU(True), pool()], []),
        (lambda: [nn.Sequential(), nn.Dropout(0.5, True), pool()], []),
    ],
)
@also_in_float32
def test_which_layers_match(build, chains, matched):
    assert_like_stock(nn.Sequential(*build()), maps())
    assert matched == chains


flag = st.booleans()
LAYERS = st.one_of(
    st.builds(conv),
    st.builds(nn.Identity),
    st.builds(nn.Softsign),
    st.builds(nn.ReLU, flag),
    st.builds(nn.ReLU6, flag),
    st.builds(nn.SiLU, flag),
    st.builds(nn.Hardswish, flag),
    st.builds(nn.Tanh),
    st.builds(nn.Sigmoid),
    st.builds(nn.ELU, st.sampled_from([1.0, 0.3]), flag),
    st.builds(nn.LeakyReLU, st.sampled_from([0.01, 0.4]), flag),
    st.builds(nn.GELU, st.sampled_from(["none", "tanh"])),
    st.builds(norm, momentum=st.sampled_from([0.1, 1.0, None]), eps=st.sampled_from([1e-5, 0.1])),
    st.builds(norm, track_running_stats=flag),
    st.builds(nn.Dropout, st.sampled_from([0, 0.3, 1]), flag),
    st.builds(nn.GaussianNoise, st.sampled_from([0, 0.5])),
    st.builds(nn.MaxPool2d, st.just(3), st.sampled_from([1, 2]), st.just(1), ceil_mode=flag),
    st.builds(pool),
)


def test_random_sequentials_equal_their_layers_called_in_turn(matched):
    @settings(max_examples=200)
    @given(st.lists(st.tuples(LAYERS, st.sampled_from(["train"] * 4 + ["eval", "hooked", "twice"])), max_size=7))
    def check(plan):
        model = nn.Sequential()
        for layer, use in plan:
            model.extend([layer.train(use != "eval")] * (1 + (use == "twice")))
            if use == "hooked":
                layer.register_forward_hook(lambda _, __, y: y + 1)
        x, stock = maps(), fastreg.revert(copy.deepcopy(model))
        try:
            step(copy.deepcopy(stock), [x])
        except RuntimeError as error:  # torch refuses an in-place layer straight after a ReLU
            assert "inplace operation" in str(error)
            return
        assert_like_stock(model, x, stock=stock)

    check()
    assert len(set(matched)) > 20


def test_settings_modes_and_children_are_read_at_each_call(matched):
    model, x = nn.Sequential(norm(), nn.ReLU(), nn.Dropout(0.5)), maps()
    edits = [
        (lambda: setattr(model[2], "p", 0.1), "norm relu dropout"),
        (lambda: setattr(model[0], "eps", 0.5), "norm relu dropout"),
        (lambda: model[0].eval(), "norm relu dropout"),
        (lambda: model[2].eval(), "norm relu"),
        (lambda: model.append(pool()), "norm relu pool"),
        (lambda: model.__setitem__(1, nn.SiLU()), "norm silu pool"),
        (lambda: model.insert(0, nn.ReLU()), "relu norm silu pool"),
        (lambda: model.__delitem__(1), "silu pool"),
    ]
    model(x)
    for edit, chain in edits:
        edit()
        matched.clear()
        assert_like_stock(model, x)
        assert matched == [chain]


def test_slices_sums_and_repeats_keep_fusing(launched):
    model, relu = block(), torch.nn.Sequential(nn.ReLU())
    head = model[:2]
    for derived, count in (
        (model[1:3], 1),
        (head + relu, 1),
        (torch.nn.Sequential(*head) + model[2:3], 1),
        (2 * model[1:3], 2),
    ):
        launched.clear()
        assert_like_stock(derived, maps())
        assert launched == ["norm relu"] * count
    with pytest.raises(TypeError):
        [] + model


def test_a_hook_sees_the_output_before_the_activation(launched):
    model, seen = block(), []
    with model[1].register_forward_hook(lambda _, __, y: seen.append(y.clone())):
        model(maps())
    assert seen[0].min() < 0
    model(maps())
    assert launched == ["norm", "norm relu pool"]


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_every_kind_of_hook_fires(kind, everywhere):
    model, fired = nn.Sequential(norm(), nn.ReLU()), []
    register = getattr(torch_module, f"register_module_{kind}") if everywhere else getattr(model[1], f"register_{kind}")
    with register(lambda layer, *_: fired.append(layer)):
        model(maps().requires_grad_()).sum().backward()
    assert model[1] in fired


def test_a_hook_may_change_later_layers(launched):
    model = block()
    model[0].register_forward_hook(lambda *_: setattr(model[2], "forward", lambda x: x))
    model(maps())
    assert launched == ["norm"]


def test_subclasses_and_patched_or_stock_dropout_layers_run_as_they_are(matched):
    class Negated(nn.ReLU):
        def forward(self, x):
            return -x

    patched = nn.ReLU()
    patched.forward = torch.neg
    for layer in (Negated(), patched):
        assert_like_stock(nn.Sequential(norm(), layer), maps())
    x = maps()
    torch.manual_seed(3)
    expected = torch.nn.Dropout()(x.relu())
    torch.manual_seed(3)
    assert torch.equal(nn.Sequential(nn.ReLU(), torch.nn.Dropout())(x), expected)
    assert matched == ["norm", "norm"]


def test_an_in_place_layer_still_overwrites_what_a_hook_kept():
    model, kept = nn.Sequential(conv(), nn.ReLU(True), norm(), pool()), []
    model[0].register_forward_hook(lambda _, __, y: kept.append(y))
    model(maps())
    assert kept[0].min() == 0


@pytest.mark.parametrize("tracked", [True, False])
def test_the_input_may_be_overwritten_where_torch_allows_it(tracked, launched):
    model, grads = nn.Sequential(nn.ReLU(), norm(), pool()), []
    leaf = maps().requires_grad_(tracked)
    for each in (fastreg.revert(copy.deepcopy(model)), model):
        x = leaf.clone()
        y = each(x)
        x.neg_()
        grads.append(torch.autograd.grad(y.square().sum(), [*each.parameters(), *[leaf] * tracked]))
    torch.testing.assert_close(*grads)
    assert launched == ["relu norm pool"]


def test_an_input_that_cannot_be_overwritten_is_not_copied():
    tail, leaf, first = [nn.ReLU(), norm(), pool()], maps().requires_grad_(), conv()
    from_leaf, from_conv = nn.Sequential(*tail)(leaf), nn.Sequential(first, *tail)(leaf)
    assert from_leaf.grad_fn.next_functions[0][0].variable is leaf
    assert "Convolution" in from_conv.grad_fn.next_functions[0][0].name()


def test_inputs_without_a_kernel_go_through_the_layers(launched):
    model = nn.Sequential(nn.ReLU(), nn.Dropout(), pool())
    assert_like_stock(model, maps((3, 6, 6)))
    assert_like_stock(model, maps().transpose(2, 3))
    assert nn.Sequential(nn.Identity(), nn.Identity())(("not", "tensors")) == ("not", "tensors")
    values, indices = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2, return_indices=True))(maps())
    assert indices.shape == values.shape
    assert launched == []


def test_bad_input_raises_what_torch_raises_and_moves_nothing():
    model = nn.Sequential(norm(), nn.ReLU())
    before = copy.deepcopy(model.state_dict())
    for shape, error, message in [
        ((2, 3, 6), ValueError, "expected 4D input"),
        ((1, 3, 1, 1), ValueError, "more than 1 value per channel"),
        ((2, 4, 6, 6), RuntimeError, "should contain 4 elements"),
    ]:
        with pytest.raises(error, match=message):
            model(maps(shape))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layer", "setting", "value", "error"),
    [
        (nn.Dropout(), "p", 1.5, ValueError),
        (nn.GaussianDropout(0.5), "p", 1, ValueError),
        (nn.GaussianNoise(1), "std", float("inf"), ValueError),
        (nn.GELU(), "approximate", "cubic", RuntimeError),
    ],
)
def test_a_bad_setting_raises_as_in_the_layer(layer, setting, value, error):
    setattr(layer, setting, value)
    with pytest.raises(error):
        nn.Sequential(layer, pool())(maps())


@pytest.mark.parametrize("dynamic", [False, True])
@also_in_float32
def test_dynamo_traces_it_whole_and_fused(dynamic, launched):
    model = nn.Sequential(nn.ReLU(), norm(momentum=None), pool(), conv(), nn.ReLU(), nn.Dropout(), pool())
    assert_like_stock(model, maps(), forward=compiled(model, backend="aot_eager", dynamic=dynamic))
    assert launched == ["relu norm pool", "relu dropout pool"]


def test_dynamo_traces_a_slice(launched):
    model = block()
    assert_like_stock(model[:3], maps(), forward=compiled(lambda x: model[:3](x), backend="eager"))
    assert launched == ["norm relu"]


def _exported(model, x):
    return torch.export.export(model, (x,)).module()


@pytest.mark.parametrize("capture", [lambda model, _: torch.fx.symbolic_trace(model), _exported], ids=["fx", "export"])
def test_tracers_see_the_layers(capture, matched):
    model = nn.Sequential(conv(), scramble(torch.nn.BatchNorm2d(3)), nn.ReLU(), pool()).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        captured = capture(model, maps())
        x = maps()
        torch.testing.assert_close(captured(x), fastreg.revert(model)(x), rtol=0, atol=0)
    assert matched == []
    assert captured.state_dict().keys() == model.state_dict().keys()
