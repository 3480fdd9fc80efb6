"""The fused chain: activation -> norm -> drop path -> + residual -> activation -> dropout or noise -> max pool."""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastreg.ops import memo, route
from fastreg.ops.call import SEED, Call, Spec, if_given
from fastreg.ops.chain import reference, sync
from fastreg.ops.chain.backward import Saved, torch_backward
from fastreg.ops.chain.reference import NO_NORM, ChainSettings, NormState
from fastreg.ops.dropout import perturb
from fastreg.ops.layout import dense_strides, is_channels_last, same_order, standard_strides, strides_for
from fastreg.ops.op import Launch, Op
from fastreg.ops.parameters import parameter_dtype
from fastreg_kernels.chain import NORMS, Backward, Chain, Forward

POOLS = ((2, 0), (3, 0), (3, 1))  # window and padding


class Operands(NamedTuple):
    x: Tensor
    residual: Tensor | None = None
    slopes: Tensor | None = None  # PReLU's: see `channel_slopes`
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None
    factors: Tensor | None = None  # drop path's, one for each sample
    mask: Tensor | None = None  # the norm's, of x's shape without the channels
    seed: Tensor | None = None


class Results(NamedTuple):
    y: Tensor
    stats: Tensor | None
    winners: Tensor | None


class Gradients(NamedTuple):
    grad_x: Tensor
    grad_residual: Tensor | None
    grad_slopes: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


def _output(call: Call, dtype: torch.dtype) -> Spec:
    chain, shape = call.settings.chain, call.shape or ()
    if not chain.window:
        return call.like(dtype)
    pooled = (*shape[:2], chain.pooled(shape[2]), chain.pooled(shape[3]))
    return Spec(pooled, dtype, strides_for(pooled, is_channels_last(shape, call.strides or ())))


def _vector(call: Call, x: Tensor, *vectors: Tensor | None) -> Spec | None:
    """On a GPU, torch's GroupNorm takes only the input's dtype."""
    chain = call.settings.chain
    dtype = parameter_dtype(x.dtype, vectors, not (chain.groups and x.is_cuda))
    return Spec((call.shape or ())[1:2], dtype) if chain.norm else None


def _slopes(call: Call, dtype: torch.dtype) -> Spec | None:
    return Spec((call.shape or ())[1:2], dtype) if call.settings.chain.prelu else None


def _factors(call: Call, dtype: torch.dtype) -> Spec | None:
    wide = torch.promote_types(dtype, torch.float32)
    return Spec((call.shape or ())[:1], wide) if call.settings.chain.drop_path else None


def _mask(call: Call) -> Spec | None:
    shape = call.shape or ()
    return Spec((*shape[:1], *shape[2:]), torch.bool) if call.settings.chain.masked else None


def _stats(call: Call) -> Spec | None:
    chain = call.settings.chain
    return Spec(chain.stats_shape(*(call.shape or ())[:2]), torch.float64) if chain.norm else None


def _has_one_value(chain: Chain, shape: Sequence[int]) -> bool:
    """Whether torch finds too few values to measure."""
    if chain.norm == "group":  # GroupNorm takes groups of one value, in a batch of several samples
        sizes = (shape[0], shape[1] // chain.groups, *shape[2:]) if chain.groups else shape[2:]
    else:
        sizes = (shape[0], *shape[2:])
    return chain.measures() and not chain.masked and all(route.certainly(size == 1) for size in sizes)


def _tracking(chain: Chain, kernels: ModuleType, like: Forward) -> Launch:
    """InstanceNorm's running statistics move towards the average of the samples'."""
    launch = kernels.prepare_forward(chain, like._replace(running_mean=None, running_var=None))
    momentum, count = chain.momentum or 0.0, math.prod(like.x.shape[2:])

    def track(t: Operands, out: Results) -> None:
        launch((*t._replace(running_mean=None, running_var=None), *out), None)
        assert out.stats is not None and t.running_mean is not None and t.running_var is not None
        mean, var = out.stats.mean(0)
        for running, value in ((t.running_mean, mean), (t.running_var, var * (count / (count - 1)))):
            running.copy_(running.double() * (1 - momentum) + value * momentum)

    return track


class _Direction(Op):
    Settings, layout_inputs = ChainSettings, ("x", "winners")

    def obstacle(self, call: Call, t: Any) -> str | None:
        chain, shape, strides = call.settings.chain, call.shape or (), call.strides or ()
        if not all(route.certainly(size > 0) for size in shape):
            return "the input is empty"
        if len(shape) < 2:
            return "the input has no channel dimension"
        if not same_order(shape, strides, strides_for(shape, is_channels_last(shape, strides))):
            return "the input is neither contiguous nor channels last"
        if chain.norm not in ("", *NORMS) or (chain.window and (chain.window, chain.padding) not in POOLS):
            return "the chain has a step that no kernel has"
        if chain.masked and chain.norm not in ("batch", "running"):
            return "only a BatchNorm takes a mask"
        if chain.groups and not (
            chain.norm == "group" and chain.groups > 0 and route.certainly(shape[1] % chain.groups == 0)
        ):
            return "the channels do not divide into a group norm's groups"
        if call.settings.group and chain.norm != "batch":
            return "only batch statistics are shared with other processes"
        if chain.drop_path and not chain.norm:
            return "drop path is fused only after a norm"
        if chain.prelu and not (chain.norm and chain.post == "leaky_relu" and call.backend == "numba"):
            return "PReLU is fused only after a norm, on a CPU"
        if chain.window and (len(shape) != 4 or chain.pooled(shape[2]) < 1 or chain.pooled(shape[3]) < 1):
            return "the input is not a batch of maps that the pool fits"
        return None

    def draws(self, settings: Any) -> bool:
        return bool(settings.chain.noise)

    def breaks_graph(self, settings: Any) -> bool:
        return bool(settings.group)  # a compiler might reorder the collectives

    def launch(self, call: Call, prepared: Any, exchanges: bool = True) -> Launch:
        exchange = sync.exchange(call) if exchanges else None
        if exchange is not None and call.settings.chain.masked:
            return lambda t, out: prepared((*t, *out), exchange._replace(mask=t.mask))
        return lambda t, out: prepared((*t, *out), exchange)


class ChainBackward(_Direction):
    name, Inputs, Outputs, results = "chain_backward", Saved, Gradients, 5

    def expects(self, call: Call, t: Saved) -> Any:
        chain, dtype = call.settings.chain, t.grad_y.dtype
        vector, saves = _vector(call, t.grad_y, t.weight, t.bias), chain_op.saves(call)
        specs = {
            "x": call.like(dtype),
            "residual": call.like(dtype),
            "slopes": _slopes(call, dtype),
            "weight": if_given(t.weight, vector),
            "bias": if_given(t.bias, vector),
            "factors": _factors(call, dtype),
            "mask": _mask(call),
            "seed": SEED if chain.noise else None,
            "stats": _stats(call),
            "winners": _output(call, torch.uint8) if chain.window else None,
        }
        return _output(call, dtype), *(specs[name] if name in saves else None for name in Saved._fields[1:])

    def outputs(self, call: Call, t: Saved) -> Any:
        like, vector = call.like(t.grad_y.dtype), _vector(call, t.grad_y, t.weight, t.bias)
        specs = {"residual": like if call.settings.chain.residual else None, "slopes": _slopes(call, t.grad_y.dtype)}
        specs |= {"weight": if_given(t.weight, vector), "bias": if_given(t.bias, vector)}
        return like, *(spec if name in call.wanted else None for name, spec in specs.items())

    def prepare(self, call: Call, like: Saved, out: Gradients) -> Launch:
        prepared = route.kernels(call.backend, "chain").prepare_backward(call.settings.chain, Backward(*like, *out))
        return self.launch(call, prepared, "x" in call.wanted)  # only x's gradient depends on other processes

    def reference(self, call: Call, t: Saved) -> Any:
        return torch_backward(call, t)


class ChainForward(_Direction):
    name, Inputs, Outputs = "chain", Operands, Results
    mutable = ("running_mean", "running_var", "batches")

    def strides(self, settings: ChainSettings, x: Tensor) -> tuple[int, ...]:
        # Without a norm torch keeps an unusual order of strides, and the mask follows that order.
        standard = standard_strides(x)
        if settings.chain.norm or same_order(x.shape, standard, x.stride()):
            return standard
        return standard if same_order(x.shape, standard, dense_strides(x)) else dense_strides(x)

    def obstacle(self, call: Call, t: Operands) -> str | None:
        chain, group = call.settings
        if (reason := super().obstacle(call, t)) or not chain.norm:
            return reason
        if any(vector is not None and vector.requires_grad for vector in (t.running_mean, t.running_var)):
            return "the running statistics require gradients"
        if t.factors is not None and t.factors.requires_grad:
            return "drop path's factors require gradients"
        if not group and _has_one_value(chain, t.x.shape):
            return "there is one value per channel"
        return None if chain.eps > 0 else "eps is not positive"

    def expects(self, call: Call, t: Operands) -> Any:
        chain, like = call.settings.chain, call.like(t.x.dtype)
        vector = _vector(call, t.x, t.weight, t.bias, t.running_mean, t.running_var)
        running = vector if chain.norm == "running" else None if chain.groups else if_given(t.running_mean, vector)
        counter = if_given(t.batches, Spec((), torch.int64)) if chain.norm not in ("", "group") else None
        affine = if_given(t.weight, vector), if_given(t.bias, vector)
        rest = _factors(call, t.x.dtype), _mask(call), SEED if chain.noise else None
        return (
            like,
            like if chain.residual else None,
            _slopes(call, t.x.dtype),
            *affine,
            running,
            running,
            counter,
            *rest,
        )

    def outputs(self, call: Call, t: Operands) -> Any:
        winners = _output(call, torch.uint8) if call.settings.chain.window and call.wanted else None
        return _output(call, t.x.dtype), _stats(call), winners

    def updates(self, call: Call) -> Sequence[str]:
        return self.mutable if call.settings.chain.measures() else ()

    def prepare(self, call: Call, like: Operands, out: Results) -> Launch:
        chain, kernels, examples = call.settings.chain, route.kernels(call.backend, "chain"), Forward(*like, *out)
        if chain.norm == "group" and like.running_mean is not None:
            return _tracking(chain, kernels, examples)
        return self.launch(call, kernels.prepare_forward(chain, examples))

    def preferred(self, call: Call, t: Operands) -> route.Route | None:
        return route.for_chain(t.x, call.settings.chain, bool(call.settings.group))

    def prepare_reference(self, call: Call, t: Any) -> Callable[[Any], Tensor]:
        """Small norms on a GPU go this way, so one with no other step is handed straight to torch."""
        chain, group = call.settings
        if group or not chain.norm or chain != chain.norm_alone():
            return super().prepare_reference(call, t)
        return lambda t: reference.normalise(chain, t[0], t[3:8], t[9])

    def reference(self, call: Call, t: Operands) -> Tensor:
        """Step by step. The noise, and a norm among other steps, go to their own ops."""
        (chain, group), state = call.settings, NormState(t.weight, t.bias, t.running_mean, t.running_var, t.batches)
        normalise = functools.partial(sync.normalise, group) if group else reference.normalise
        run = functools.partial(
            reference.run, chain, t.x, t.residual, state, factors=t.factors, mask=t.mask, slopes=t.slopes
        )
        if call.backend == "torch":
            return run(normalise=normalise)
        alone = chain.norm_alone()
        if chain != alone and not route.is_traced(t.x) and t.x.numel():
            return run(perturb, lambda _, x, s, mask: run_chain(alone, x, None, s, group, None, mask))
        return run(perturb, normalise)

    def saves(self, call: Call) -> Sequence[str]:
        chain = call.settings.chain
        if chain.winners_suffice():
            return ("winners",)
        residual = ["residual"] * bool(chain.residual and chain.post)
        return "x", "slopes", "weight", "bias", "factors", "mask", "seed", "stats", "winners", *residual

    def backward(self, call: Call, grad_y: Tensor, **saved: Tensor | None) -> Gradients:
        t = grad_y, *map(saved.get, Saved._fields[1:])
        return (backward_op.bound_call(call, t) if is_dynamo_compiling() else memo.find(backward_op.bind, call, t)).run(
            t
        )


chain_op, backward_op = ChainForward(), ChainBackward()


def norm_call(step: tuple[str, float | None, float], groups: int, masked: bool, group: int, backend: str) -> Call:
    """For a norm with no other step. `step` is its statistics, momentum and eps."""
    chain = Chain(norm=step[0], momentum=step[1], eps=step[2], groups=groups, masked=masked)
    return Call(ChainSettings(chain, group), backend)


kept_norm_call = functools.lru_cache(maxsize=256)(norm_call)  # not under Dynamo, where the numbers may be symbols


def run_norm(step: tuple[str, float | None, float], groups: int, x: Tensor, *state: Tensor | None) -> Tensor:
    """`state` is all the fields of a NormState."""
    t = x, None, None, *state, None, None, None
    if is_dynamo_compiling():
        return chain_op.run(norm_call(step, groups, False, 0, route.requested), t)
    return memo.find(chain_op.bind, kept_norm_call(step, groups, False, 0, route.requested), t).run(t)


def channel_slopes(x: Tensor, weight: Tensor | None) -> Tensor | None:
    """PReLU's weight as the chain takes it: a slope for each channel, in x's dtype as autocast would cast it."""
    return None if weight is None else weight.expand(x.shape[1]).to(x.dtype).contiguous()


def run_chain(
    chain: Chain,
    x: Tensor,
    residual: Tensor | None = None,
    state: NormState = NO_NORM,
    group: int = 0,
    factors: Tensor | None = None,
    mask: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Tensor:
    """Run the chain: in one kernel where one can, otherwise step by step, raising what torch raises."""
    return chain_op(
        ChainSettings(chain, group), Operands(x, residual, channel_slopes(x, slopes), *state, factors, mask)
    )
