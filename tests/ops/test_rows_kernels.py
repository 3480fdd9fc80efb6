"""The launches of `fastreg_kernels.rows`, against float64 with the decisions of the dropout and mask kernels."""

import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastreg_kernels.noise import terms
from fastreg_kernels.rows import Backward, Forward, Rows, working_dtype
from tests.support import assert_matches

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
DROPOUT, DROP_PATH = Rows("layer", "dropout", amount=0.3), Rows("rms", "drop_path", amount=0.4)
GUARD = 64  # elements around each output, which have to stay as they were


class Kernels:
    def __init__(self, backend, device):
        self.package, self.device = {"numba": "cpu", "triton": "gpu"}[backend], device
        self.seed, self.guarded = torch.tensor([0x123456789ABCDEF], device=device), []

    def module(self, name):
        return importlib.import_module(f"fastreg_kernels.{self.package}.{name}")

    def random(self, shape, dtype):
        return dtype and torch.randn(shape, dtype=F64).to(self.device, dtype)

    def output(self, shape, dtype):
        if not dtype:
            return None
        self.guarded.append(
            torch.full((torch.Size(shape).numel() + 2 * GUARD,), torch.nan, dtype=dtype).to(self.device)
        )
        return self.guarded[-1][GUARD:-GUARD].view(shape)

    def launch(self, direction, settings, tensors):
        like = tensors._make(None if t is None else t.to("meta") for t in tensors)
        getattr(self.module("rows"), f"prepare_{direction}")(settings, like)(tuple(tensors))
        assert all(t[:GUARD].isnan().all() and t[-GUARD:].isnan().all() for t in self.guarded)
        return tensors

    def factors(self, settings, shape):
        numbers, ones = terms("dropout", settings.amount), torch.ones(shape, device=self.device)
        if settings.noise == "dropout":
            self.module("dropout").prepare("dropout", numbers, ones)(ones, ones, self.seed)
        elif settings.noise:
            kept = torch.empty(shape[0], dtype=torch.uint8, device=self.device)
            self.module("masking").prepare_draw(numbers.threshold, kept)(kept, self.seed)
            ones = kept.view(-1, *[1] * (len(shape) - 1))
        return (ones != 0).double() * numbers.scale

    def check(self, settings, x, residual=F32, weight=F32, bias=F32, outside=True, skipped=(), grad=None):
        """The dtypes of the other inputs, or None. `outside`: the sum has a gradient of its own."""
        shape, last, dtype = x.shape, x.shape[-settings.axes :], residual or x.dtype
        x, seed = x.to(self.device), self.seed if settings.noise else None
        residual, weight, bias = self.random(shape, residual), self.random(last, weight), self.random(last, bias)
        combines = residual is not None or seed is not None
        outputs = self.output(shape, dtype), self.output(shape, dtype if combines else None)
        stats = self.output(settings.stats_shape(shape), working_dtype(dtype))
        f = self.launch("forward", settings, Forward(x, residual, weight, bias, seed, *outputs, stats))
        factors, summed = self.factors(settings, shape), f.summed if combines else x
        assert_matches(summed, x.double() * factors + (0 if residual is None else residual.double()))

        leaves = [summed, x.new_ones(last) if weight is None else weight, x.new_zeros(last) if bias is None else bias]
        s, w, b = leaves = [t.double().clone().requires_grad_() for t in leaves]
        axes = tuple(range(-settings.axes, 0))
        centred = s - s.mean(axes, keepdim=True) if settings.centres() else s
        scale = (centred.square().mean(axes, keepdim=True) + settings.eps).rsqrt()
        y = centred * scale * w + b
        assert_matches(f.y, y)

        grad = self.random(shape, dtype) if grad is None else grad.to(self.device)
        grad_summed = self.random(shape, dtype if outside else None)
        inputs = {"x": x, "residual": residual, "weight": weight, "bias": bias}
        grads = [None if t is None or n in skipped else self.output(t.shape, t.dtype) for n, t in inputs.items()]
        self.launch("backward", settings, Backward(grad, grad_summed, summed, weight, stats, seed, *grads))
        for_sum, for_weight, for_bias = torch.autograd.grad(y, leaves, grad.double())
        for_sum = for_sum + grad_summed.double() if outside else for_sum
        # A gradient may cancel to nothing, so errors are measured against the terms that make it up.
        sizes = [(grad * w * scale).detach()] * 2 + [grad * (x.numel() / w.numel()) ** 0.5] * 2
        for ours, theirs, size in zip(grads, (for_sum * factors, for_sum, for_weight, for_bias), sizes, strict=True):
            if ours is not None:
                assert_matches(
                    ours, theirs, scale=max(float(t.nan_to_num(0, 0, 0).abs().max()) for t in (size, theirs))
                )
        return f, grads


@pytest.fixture
def kernels(backend, device):
    return Kernels(backend, device)


def plain(kernels, settings, x, **changes):
    return kernels.check(settings, x, **{"residual": None, "outside": False} | changes)


@pytest.mark.parametrize("settings", [DROPOUT, DROP_PATH], ids=["dropout", "drop path"])
@given(shape=st.tuples(st.integers(1, 9), st.integers(1, 30), st.integers(1, 150) | st.sampled_from([64, 192])))
def test_any_shape(kernels, settings, shape):
    kernels.check(settings, torch.randn(shape))


@pytest.mark.parametrize("settings", [DROPOUT, DROP_PATH], ids=["dropout", "drop path"])
@pytest.mark.parametrize("shape", [(1, 1), (700, 1), (3, 4096), (5, 8192), (3, 8193), (2, 3, 20480)])
def test_the_shortest_and_long_rows(kernels, settings, shape):
    kernels.check(settings, torch.randn(shape))


@pytest.mark.parametrize("settings", [Rows(axes=2), Rows("rms", axes=3)], ids=["layer", "rms"])
def test_a_plain_norm_over_several_axes(kernels, settings):
    plain(kernels, settings, torch.randn(4, 5, 23))


@pytest.mark.parametrize(
    ("settings", "x", "residual", "parameters"),
    [
        (DROPOUT, F64, F64, F64),
        (DROPOUT, BF16, BF16, BF16),
        (DROPOUT, BF16, F32, F32),
        (DROP_PATH, F16, F16, F32),
    ],
)
def test_dtypes(kernels, settings, x, residual, parameters):
    for width in (77, 8200):
        f, _ = kernels.check(settings, torch.randn(5, 2, width, dtype=x), residual, parameters, parameters)
        assert f.y.dtype == residual


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (Rows(), {"weight": None, "bias": None}),
        (DROPOUT, {"residual": None, "weight": None, "skipped": ["x"]}),
        (Rows("rms"), {"bias": None, "skipped": ["residual"]}),
    ],
)
def test_absent_tensors(kernels, settings, changes):
    kernels.check(settings, torch.randn(70, 100), outside=False, **changes)


@pytest.mark.parametrize("width", [128, 9000])
def test_y_is_the_same_without_the_other_outputs(kernels, width):
    f, _ = kernels.check(DROPOUT, torch.randn(3, width, dtype=BF16), BF16, BF16, BF16)
    bare = f._replace(y=kernels.output(f.y.shape, BF16), summed=None, stats=None)
    assert torch.equal(kernels.launch("forward", DROPOUT, bare).y, f.y)


@pytest.mark.parametrize("amount", [0.0, 1.0])
def test_the_ends_of_the_rate(kernels, amount):
    kernels.check(DROPOUT._replace(amount=amount), torch.randn(4, 64))


@pytest.mark.parametrize("width", [2, 100, 768, 70001])
@pytest.mark.parametrize("mean", [1e4, -1e6])
def test_a_large_mean(kernels, width, mean):
    plain(kernels, Rows(), torch.randn(3, width) + mean)


@pytest.mark.parametrize("width", [1000, 10000])
def test_outliers_and_constant_rows(kernels, width):
    x = torch.randn(4, width)
    x[0, 0], x[1, : width // 2], x[2], x[3] = 1e7, 1e5, 1234.5, 0
    for row in x:
        plain(kernels, Rows(), row[None])


@pytest.mark.parametrize("settings", [Rows(), Rows("rms")], ids=["layer", "rms"])
def test_nan_and_infinity_stay_in_their_rows(kernels, settings):
    x = torch.randn(5, 37)
    x[1, 36], x[3, 0] = torch.nan, torch.inf
    f, grads = plain(kernels, settings, x)
    assert f.y.isnan().any(1).tolist() == grads[0].isnan().any(1).tolist() == [False, True, False, True, False]


def test_float16_does_not_overflow(kernels):
    kernels.check(DROP_PATH._replace(amount=0.0), torch.tensor([[6e4, -6e4] * 20], dtype=F16), F16)


def test_the_parameters_sums_over_many_rows(kernels):
    plain(kernels, Rows(), torch.randn(200_000, 3), grad=torch.full((200_000, 3), 0.1))


def test_streamed_outputs():
    Kernels("numba", "cpu").check(DROPOUT, torch.randn(2100, 768))


@pytest.mark.parametrize("shape", [(1000, 200), (9, 20480)])
def test_any_thread_count_gives_the_same_bits(shape):
    found, threads = [], torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            f, grads = Kernels("numba", "cpu").check(DROPOUT, torch.randn(shape))
            found.append([f.y, f.summed, f.stats, *grads])
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("settings", [Rows("group"), Rows(noise="alpha_dropout")])
def test_an_unknown_step_raises(kernels, settings):
    x = torch.ones(2, 3, device=kernels.device)
    with pytest.raises(ValueError, match="unknown"):
        kernels.launch("forward", settings, Forward(x, None, None, None, None, x.clone(), None, None))
