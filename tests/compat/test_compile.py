"""torch.compile on the registered ops."""

import copy

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg import nn
from fastreg.ops.excitation import average_maps, gate_maps
from tests.compat.subjects import assert_close, build, maps, norm, seeded, step


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


class Together(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.subjects = nn.ModuleList(build(name) for name in names)

    def forward(self, x):
        return torch.cat([subject(x).flatten(1) for subject in self.subjects], 1)


def assert_like_eager(model, compile, *inputs):
    """With one compilation for all the inputs."""
    eager, compiled = copy.deepcopy(model), compile(model)
    for index, x in enumerate(inputs):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(step(model, x, compiled), step(eager, x))
        assert_close(model.state_dict(), eager.state_dict())


def test_one_whole_graph_serves_every_batch_size(backend, device):
    names = ["frozen norm", "norm add relu", "penalty", "gaussian noise", "alpha dropout", "channel dropout"]
    names += ["drop block", "relu dropout pool"]
    # The graph is the same for both backends, but for the name that it passes on.
    model = Together(names if backend == "numba" else ["dropout", "norm relu dropout pool"]).to(device)

    def compile(model):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        return lambda x: torch._dynamo.mark_dynamic(x, 0) or compiled(x)

    assert_like_eager(model, compile, *(maps(device, (batch, 3, 4, 4)) for batch in (5, 2)))


def test_inductor_with_dynamic_shapes():
    model = Together(["dropout", "norm relu dropout pool"])
    inputs = [maps(shape=(5, 3, 6, 6)), maps(shape=(2, 3, 4, 4))]
    with fastreg.backend("numba"):
        assert_like_eager(model, torch.compile(fullgraph=True, dynamic=True), *inputs)


def test_inductors_seeds_differ_between_calls_and_repeat_in_a_checkpoint():
    layer = nn.Dropout(0.5)

    @torch.compile(fullgraph=True)
    def twice(x):
        return layer(x), checkpoint(lambda x: layer(x).square(), x, use_reentrant=False)

    x = torch.ones(256, dtype=torch.float64, requires_grad=True)
    with fastreg.backend("numba"):
        first, second = seeded(twice)(x)
        assert not torch.equal(first, twice(x)[0]) and torch.equal(first, seeded(twice)(x)[0])
        assert not torch.equal(first != 0, second != 0)
        assert torch.equal(torch.autograd.grad(second.sum(), x)[0], 2 * second)


def test_a_cumulative_average_before_a_pool_on_tiny_maps():
    model = nn.Sequential(nn.BatchNorm2d(3, momentum=None), nn.ReLU(), nn.MaxPool2d(3, 2, 1)).double()
    with fastreg.backend("auto"):
        assert_like_eager(model, torch.compile(backend="aot_eager", fullgraph=True), maps(shape=(5, 3, 4, 4)).double())


def test_in_place_dropout_the_cumulative_average_and_other_strides():
    model = nn.Sequential(norm(momentum=None), nn.Tanhshrink(), nn.Dropout(0.3, inplace=True)).double()
    x = maps(shape=(2, 3, 4, 8))[..., ::2].transpose(2, 3)
    with fastreg.backend("numba"):
        assert_like_eager(model, torch.compile(backend="aot_eager", fullgraph=True), x, x)


def test_sizes_that_depend_on_the_data():
    layers = nn.Sequential(nn.ReLU(), nn.Dropout(0.3))
    x = maps(shape=(6, 3, 4, 4)).detach()

    def chosen(x):
        return layers(x[x[:, 0, 0, 0] > 0])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        y = torch.compile(chosen, backend="aot_eager", fullgraph=True)(x)
    assert y.shape == chosen(x).shape and (y == 0).any() and (y != 0).any()


def test_transforms_inside_a_graph():
    model, x = build("frozen norm"), maps(shape=(2, 2, 3, 4, 4)).detach()
    per_sample = torch.func.vmap(torch.func.grad(lambda x: model(x).square().sum()))
    assert_close(torch.compile(per_sample, backend="aot_eager", fullgraph=True)(x), per_sample(x))


def test_compiled_autograd_after_an_eager_forward():
    model, x = Together(["norm relu", "dropout", "channel dropout", "penalty"]), maps()
    with fastreg.backend("numba"):
        expected = step(model, x)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            assert_close(step(model, x), expected)


@pytest.mark.parametrize(
    ("activated", "mode", "ops"),
    [(False, torch.enable_grad, 0), (True, torch.enable_grad, 1), (True, torch.no_grad, 0)],
)
def test_chains_that_the_compiler_runs_as_fast_are_left_to_it(activated, mode, ops):
    model, x, graphs = nn.Sequential(norm(), *[nn.ReLU()] * activated).double(), maps(), []
    eager = copy.deepcopy(model)
    backend = aot_autograd(fw_compiler=lambda module, _: graphs.append(module.code) or module)
    with mode(), fastreg.backend("auto"):
        assert_close(torch.compile(model, backend=backend, fullgraph=True)(x), eager(x))
    assert_close(model.state_dict(), eager.state_dict())
    assert graphs[0].count("ops.fastreg.chain") == ops


def test_a_change_of_backend_reaches_compiled_code():
    compiled, x = torch.compile(nn.Dropout(), backend="eager", fullgraph=True), maps()
    for name in ("numba", "torch"):
        with fastreg.backend(name):
            assert_close(seeded(compiled)(x), seeded(nn.Dropout())(x))


class Calls(TorchDispatchMode):
    """The first call of each of fastreg's ops."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastreg":
            self.seen.setdefault(op, tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args))
        return op(*args, **kwargs or {})


def registered_calls(device):
    x = maps(device)
    images = x.detach().float()
    with Calls() as calls:
        for name in ("dropout", "norm relu dropout pool", "channel dropout", "drop block", "penalty"):
            build(name, device)(x).sum().backward()
        with fastreg.backend("numba"):  # these have no other kernel
            norms = [(torch.nn.BatchNorm2d(16), torch.nn.ReLU6()) for _ in range(2)]
            block = fastreg.nn.Sequential(*norms[0], torch.nn.Conv2d(16, 16, 3, groups=16, bias=False), *norms[1])
            block(torch.randn(2, 16, 5, 5).contiguous(memory_format=torch.channels_last)).sum().backward()
            features = maps().contiguous(memory_format=torch.channels_last)
            gate_maps(features, average_maps(features)).sum().backward()
            heads = maps()
            nn.functional.scaled_dot_product_attention(heads, heads * 2, heads * 3, dropout_p=0.3).sum().backward()
        weight = torch.ones(x.shape[-1], dtype=x.dtype, device=device)
        nn.functional.dropout_add_layer_norm(x, x * 2, weight, None, 0.3).sum().backward()
        fastreg.proximal_l1(x.detach().clone(), 0.1, 1)
        fastreg.augment.ImageAugment(rotation_range=30, mean=0.5)(images, torch.tensor([1, 0], device=device))
        recipe = fastreg.augment.ImageAugment(output_size=3, resized_crop_scale=(0.5, 1), policy="rand")
        recipe([torch.zeros(3, side, 5, dtype=torch.uint8, device=device) for side in (4, 6)])
        fastreg.augment.CutMix(2)(images, torch.eye(2, device=device))
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastreg::")}
    assert {op.name() for op in calls.seen} == {name for name in names if "::call_" not in name}
    return {op: args for op, args in calls.seen.items() if "::draw_" not in op.name()}


def test_opcheck_on_every_registered_op(backend, device):
    # The other checks do not run a backend's code any differently.
    options = {} if backend == "numba" else {"test_utils": ("test_schema", "test_faketensor")}
    for op, args in registered_calls(device).items():
        differentiable = not op.name().endswith(("backward", "gradient", "shrink", "augment", "augment_list", "mix"))
        names = [argument.name for argument in op._schema.arguments]

        def track(name, value, differentiable=differentiable):
            tracked = differentiable and not name.endswith(("_mean", "_var"))
            return tree_map_only(
                torch.Tensor, lambda t: t.detach().requires_grad_(tracked and t.is_floating_point()), value
            )

        torch.library.opcheck(op, tuple(map(track, names, args)), **options)


def test_a_registered_op_checks_each_tensor():
    def freed(tensor):
        tensor = tensor.clone()
        tensor.untyped_storage().resize_(0)
        return tensor

    with fastreg.backend("numba"):
        calls = registered_calls("cpu")
    for op, args in calls.items():
        for index, value in enumerate(args):
            if not isinstance(value, torch.Tensor):
                continue
            resized = [] if op.name() == "fastreg::augment" and index < 2 else [value.new_zeros(value.numel() + 1)]
            for wrong in (freed(value), value.to(torch.int16), *resized):
                with pytest.raises(RuntimeError, match="cannot run|storage"):
                    op(*args[:index], wrong, *args[index + 1 :])
    x, indices, *rest = calls[torch.ops.fastreg.augment.default]
    with pytest.raises(IndexError, match="has to lie in"):
        torch.ops.fastreg.augment(x, indices + 10**9, *rest)
