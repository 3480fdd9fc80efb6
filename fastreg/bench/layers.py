"""Turns a case of the catalogue into work to check and time."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import fastreg
from fastreg.bench.case import OURS, TOLERANCE, Work, WrongResult, compiled, require_close
from fastreg.tools.catalogue import Case
from fastreg.tools.libraries import FASTREG, STOCK, Call, Library, attention_with, library
from fastreg.tools.masks import borrowed_noise
from fastreg.tools.stream import NOISES
from fastreg.tools.trial import ALL, Trial, make_inputs, make_module
from fastreg_kernels.attention import noise_shape

_CHECKED_ELEMENTS = 2**22
_CHECK_SEED = 1
# The interfaces that start from a stock model. The compile backend fuses only fastreg's own drop path.
_UNCHANGED = {"converted": STOCK, "backend": library(STOCK, DropPath=FASTREG.DropPath)}


def _ours(case: Case, inputs: Sequence[Tensor]) -> Trial:
    module = make_module(case, _UNCHANGED.get(case.way, FASTREG), inputs[0].device)
    if case.way == "converted":
        return Trial(case, fastreg.convert(module), inputs)
    return Trial(case, module, inputs, _forward(case, FASTREG, module, case.way))


def _forward(case: Case, nn: Library, module: Module, way: str) -> Any:
    if way == "function" and case.entry.function:
        return case.entry.function(nn, module)
    return compiled(module, "fastreg" if way == "backend" else way) if way in ("backend", "inductor") else module


def _sampled_channels(x: Tensor) -> slice:
    """All channels, or of a large tensor evenly spaced ones up to the last: float64 on all of it takes too long."""
    step = -(-x.numel() // _CHECKED_ELEMENTS)
    return slice((x.shape[1] - 1) % step, None, step)


def _require_moments(values: Tensor, mean: float, std: float, draws: float) -> None:
    """Raise WrongResult unless the values fit `draws` independent ones with this mean and standard deviation."""
    found_std, found_mean = map(float, torch.std_mean(values))
    slack = std * (8 / math.sqrt(draws) + 0.01)
    if not (abs(found_mean - mean) <= slack and abs(found_std - std) <= slack):
        raise WrongResult(f"the noise has mean {found_mean:.3g} and std {found_std:.3g}, not {mean:.3g} and {std:.3g}")


def _borrowed(ours: Trial, channels: slice, name: str, amount: float, *block: int) -> Module:
    """A random layer with the numbers that fastreg's draws, whatever runs it."""
    if ours.case.mode == "eval":
        return torch.nn.Identity()
    alone = sum(not list(module.children()) for module in ours.module.modules()) == 1
    layer = ours.forward if alone else getattr(FASTREG, name)(amount, *block)  # a compiler may draw its own numbers
    like = ours.inputs[0]
    if not alone and (y := ours.forward(*ours.inputs)).shape == like.shape:
        like = y  # the numbers follow the layout, which a norm may change
    noise = borrowed_noise(lambda x: layer(x)[:, channels], like, _CHECK_SEED)
    at_one = noise(like.new_ones(()))
    draws = at_one.shape[: NOISES[name].axes].numel() / math.prod(block) ** 2
    _require_moments(at_one, *NOISES[name].moments(amount, *block), draws)
    return Call(noise)


def _borrowed_attention(ours: Trial, channels: slice, p: float) -> Module:
    """Attention's mask is that of dropout on its weights."""
    query = ours.inputs[0]
    torch.manual_seed(_CHECK_SEED)
    factors = FASTREG.Dropout(p).train(ours.module.training)(torch.ones(noise_shape(query, query), device=query.device))
    return Call(partial(attention_with, factors[:, channels]))


def _check(ours: Trial) -> None:
    x = ours.inputs[0]
    channels = _sampled_channels(x) if ours.case.entry.by_channel else ALL
    noises = {name: partial(_borrowed, ours, channels, name) for name in NOISES}
    nn = library(STOCK, **noises, Attention=partial(_borrowed_attention, ours, channels))
    expected = ours.exact(nn, x.device, channels)
    torch.manual_seed(_CHECK_SEED)
    for what, tensors in ours.results(channels).items():
        # Rounding flips a small share of the gates and pool winners, each of which changes a gradient wholly.
        tolerance = TOLERANCE[x.dtype] ** (0.5 if what == "a gradient" else 1)
        for found, wanted in zip(tensors, expected[what], strict=True):
            require_close(what, found, wanted, tolerance)


def layer_work(case: Case, device: torch.device, peers: Mapping[str, str]) -> Work:
    """`peers` gives the way of each of stock's runs. Those of a case that is not tracked belong under no_grad."""
    inputs = make_inputs(case, device)
    ours = _ours(case, inputs)
    runs = {OURS: ours.run}
    for name, way in peers.items():
        stock = make_module(case, STOCK, device)
        runs[name] = Trial(case, stock, inputs, _forward(case, STOCK, stock, way), ours.grads).run
    passes = case.entry.bench.passes if case.entry.bench and case.tracked else (0, 0)
    return Work(runs, partial(_check, ours), passes[0] * case.nbytes + passes[1] * sum(g.nbytes for g in ours.grads))
