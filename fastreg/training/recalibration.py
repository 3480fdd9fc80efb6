"""Measures the norms' running statistics again, on the inputs that they get in eval mode (Li et al. 2019)."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastreg.nn import SyncBatchNorm
from fastreg.torch_internals import BatchNormBase
from fastreg.training.random_state import forked_random_state

BatchCall = Callable[[Any, Any], object]  # takes the model and a batch

_INSTANCE_NORMS = (torch.nn.InstanceNorm1d, torch.nn.InstanceNorm2d, torch.nn.InstanceNorm3d)


def tracks_statistics(layer: Any) -> bool:
    is_norm = isinstance(layer, (BatchNormBase, *_INSTANCE_NORMS))
    return is_norm and layer.track_running_stats and layer.running_mean is not None


def _learns(layer: Any) -> bool:
    """Whether a call updates the layer's running statistics. InstanceNorm treats a momentum of None as 0."""
    return layer.training and layer.momentum != 0 and (layer.momentum is not None or isinstance(layer, BatchNormBase))


def _kept(args: tuple, kwargs: dict[str, Any]) -> int | None:
    """How many positions a call's mask keeps, if it has one."""
    mask = args[1] if len(args) > 1 else kwargs.get("mask")
    return int(mask.sum()) if isinstance(mask, Tensor) and mask.dtype == torch.bool else None


class _Average:
    """A forward hook that averages the statistics of each batch, which a momentum of 1 leaves in the buffers."""

    def __init__(self, layer: Module) -> None:
        self.latest = _copied(layer)
        self.total: Any = 0
        self.count = 0

    def __call__(self, layer: Module, args: tuple, kwargs: dict[str, Any], output: Tensor) -> None:
        before, self.latest, kept = self.latest, _copied(layer), _kept(args, kwargs)
        # A batch whose mask keeps fewer than two values leaves the buffers alone, and does not count.
        if isinstance(layer, SyncBatchNorm):  # this process sees only part of each batch, so all batches weigh the same
            count = int(kept is None or not torch.equal(before, self.latest))
        else:
            count = output.numel() // self.latest.shape[1] if kept is None else kept * (kept > 1)
        self.total = self.total + count * self.latest
        self.count += count


def _statistics(layer: Any) -> list[Tensor]:
    return [layer.running_mean, layer.running_var]


def _copied(layer: Module) -> Tensor:
    return torch.stack(_statistics(layer)).cpu().double()


def _learning_layers(model: Module) -> tuple[dict[str, Any], list[str]]:
    """The norms whose statistics training would update, and warnings about any that are unexpectedly left out."""
    tracking = {name: layer for name, layer in model.named_modules() if tracks_statistics(layer)}
    if not tracking:
        return {}, ["recalibrate changed nothing: the model has no BatchNorm or InstanceNorm with running statistics"]
    # Frozen layers are recognised by their eval mode, which `model.eval()` hides. A model that freezes them in its own
    # `train()` shows them again when that is called.
    erased = not model.training and not any(layer.training for layer in tracking.values())
    if erased:
        model.train()
    layers = {name: layer for name, layer in tracking.items() if _learns(layer)}
    if erased:
        model.eval()
    if not layers:
        return {}, [_left_alone(tracking, "eval mode or a momentum of 0 marks their statistics as frozen")]
    # Frozen parameters hint at frozen statistics, unless every norm has them, as with LoRA or a weight average.
    frozen = [name for name, layer in layers.items() if layer.affine and not layer.weight.requires_grad]
    if erased and 0 < len(frozen) < len(layers):
        reason = "their parameters are frozen. If their statistics are not, call model.train() first"
        return {name: layer for name, layer in layers.items() if name not in frozen}, [_left_alone(frozen, reason)]
    return layers, []


def _left_alone(names: Iterable[str], reason: str) -> str:
    return f"recalibrate left {', '.join(name or 'the model' for name in names)} alone: {reason}"


def _feed(model: Module, batch: Any, device: torch.device) -> None:
    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        model(**{name: moved(value) for name, value in batch.items()})
    else:
        model(moved(batch[0] if isinstance(batch, list | tuple) else batch))


@torch.no_grad()
def _measure(model: Module, batches: Iterable[Any], call: BatchCall | None) -> tuple[dict[str, _Average], list[str]]:
    """Run the batches, and leave the model and the random state as they were."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        layers, remarks = _learning_layers(model)
        if not layers:
            return {}, remarks
        for module in model.modules():
            module.training = False
        averages: dict[str, _Average] = {}
        for name, layer in layers.items():
            undo.callback(setattr, layer, "momentum", layer.momentum)
            for buffer in layer.buffers(recurse=False):
                undo.callback(buffer.copy_, buffer.clone())
            layer.reset_running_stats()
            averages[name] = _Average(layer)
            undo.enter_context(layer.register_forward_hook(averages[name], with_kwargs=True))
            layer.training, layer.momentum = True, 1.0

        devices = [tensor.device for tensor in (*model.parameters(), *model.buffers())]
        undo.enter_context(forked_random_state({device.index for device in devices if device.type == "cuda"}))
        if "torch._dynamo" in sys.modules:  # code that is already compiled would skip the hooks
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for batch in batches:
            if call is None:
                _feed(model, batch, devices[0])
            else:
                call(model, batch)
    if not any(average.count for average in averages.values()):
        raise ValueError(
            "no data reached a norm: batches is empty or used up"
            + ", or call does not run the model" * (call is not None)
        )
    if unreached := [name for name, average in averages.items() if not average.count]:
        remarks.append(_left_alone(unreached, "no batch reached them"))
    return averages, remarks


def check_arguments(batches: Iterable[Any], call: BatchCall | None) -> None:
    if isinstance(batches, Tensor):
        raise TypeError("batches has to be an iterable of batches, not a tensor: pass tensor.split(batch_size)")
    if isinstance(call, Module) or not (call is None or callable(call)):
        raise TypeError(f"call has to be a function of the model and a batch, but got a {type(call).__name__}")


def recalibrate(model: Module, batches: Iterable[Any], call: BatchCall | None = None) -> None:
    """Replace the running statistics by their average over `batches`, with dropout, noise and augmentation off.

    `call(model, batch)` runs the model on a batch. Without it, a batch is the model's input, a tuple or list that
    starts with it, or a dict of keyword arguments. Nothing else changes: not weights, modes, momenta, counters, frozen
    layers or the random state. If it fails, nothing changes.
    """
    check_arguments(batches, call)
    averages, remarks = _measure(model, batches, call)
    found = {name: mean.total / mean.count for name, mean in averages.items() if mean.count}
    for name, statistics in found.items():
        if not statistics.isfinite().all():
            raise ValueError(f"the statistics of {name or 'the model'} are not finite: look for NaN in the batches")
    for remark in remarks:
        warnings.warn(remark, stacklevel=2)
    for name, statistics in found.items():
        for buffer, values in zip(_statistics(model.get_submodule(name)), statistics, strict=True):
            buffer.copy_(values)
