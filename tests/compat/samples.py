"""PyTorch's own sample inputs through the kernels. Importing them freezes backend flags, so this is a script:

python -m tests.compat.samples numba triton

With --common, Numba skips the samples that lack a weight, a bias or running statistics, as each kind compiles anew.
Both backends then skip GroupNorm and InstanceNorm, whose samples are slow in Triton's interpreter.
"""

import copy
import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import fastreg
import fastreg.nn.functional as F
from fastreg.fusion import matcher, table
from fastreg.ops import route
from fastreg.ops.chain import run_chain
from tests.compat.subjects import assert_close, assert_equal, ramp

DTYPE = torch.float64


def samples(name, device):
    info = next(info for info in op_db if info.name == f"nn.functional.{name}" and not info.variant_test_name)
    return info.sample_inputs(device, DTYPE, requires_grad=True)


def skipped(*tensors):
    common = "--common" in sys.argv and route.requested == "numba"
    return common and any(tensor is None for tensor in tensors)


def outcome(function, *arguments, **options):
    """The output, the gradients, and the tensor arguments afterwards."""
    arguments, options = copy.deepcopy((arguments, options))
    tensors = [t for t in (*arguments, *options.values()) if isinstance(t, torch.Tensor)]
    if isinstance(function, torch.nn.Module):
        tensors += [*function.parameters(), *function.buffers()]
    y = function(*arguments, **options)
    tracked = [t for t in tensors if t.requires_grad]
    return y, torch.autograd.grad(y, tracked, ramp(y), materialize_grads=True), tensors


def norm_layers(device):
    names = ("BatchNorm",) if "--common" in sys.argv else ("BatchNorm", "GroupNorm", "InstanceNorm")
    for info in module_db:
        if info.module_cls.__name__.startswith(names):
            for training in (True, False):
                for sample in info.module_inputs_func(info, device, DTYPE, True, training):
                    made = sample.constructor_input
                    stock = info.module_cls(*made.args, **made.kwargs).to(device, DTYPE).train(training)
                    ours = fastreg.convert(copy.deepcopy(stock))
                    if not skipped(stock.weight, stock.bias, getattr(stock, "running_mean", 0)):
                        yield assert_close(*(outcome(layer, *sample.forward_input.args) for layer in (ours, stock)))


def batch_norm(device):
    for sample in samples("batch_norm", device):
        arguments = (sample.input, *sample.args)
        functions = (F.batch_norm, torch.nn.functional.batch_norm)
        # No kernel takes an eps of zero.
        if sample.kwargs.get("eps", 1) > 0 and not skipped(*sample.args, *sample.kwargs.values()):
            yield assert_close(*(outcome(function, *arguments, **sample.kwargs) for function in functions))


def dropout(device):
    for name, shared in [("dropout", 0), ("dropout2d", 2), ("dropout3d", 3)]:
        for sample in samples(name, device):
            x, p, training = sample.input, sample.kwargs.get("p", 0.5), sample.kwargs.get("training", True)
            y, (grad,), _ = outcome(getattr(F, name), x, **sample.kwargs)
            kept = y != 0
            factors = kept.double() / (1 - p or 1) if training else torch.ones_like(x)
            assert_close([y, grad], [x * factors, ramp(x) * factors])
            if training and p in (0, 1):
                assert_equal(kept, torch.full_like(kept, p == 0))
            if shared and x.numel():
                maps = kept.flatten(2 if name == "dropout2d" else x.dim() - shared)
                assert_equal(maps.all(-1), maps.any(-1))
            yield


def max_pool(device):
    for sample in samples("max_pool2d", device):
        options = sample.kwargs | {"return_indices": False, "kernel_size": 3, "stride": 2}  # the samples' are oblong
        settings = [options[key] for key in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
        step = table.FUNCTIONS[torch.max_pool2d](*settings)
        if not isinstance(step, str) and sample.input.dim() == 4:
            ours = outcome(lambda x, steps=step.steps: run_chain(matcher.chain_of(steps), x), sample.input)
            yield assert_close(ours, outcome(torch.nn.functional.max_pool2d, sample.input, **options))


FAMILIES = [norm_layers, batch_norm, dropout, max_pool]

if __name__ == "__main__":
    for backend in (name for name in sys.argv[1:] if name != "--common"):
        with fastreg.backend(backend):
            for family in FAMILIES:
                device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
                print(f"{backend} {family.__name__}: {len(list(family(device)))} samples")
