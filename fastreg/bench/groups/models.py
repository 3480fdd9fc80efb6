"""Whole training steps in channels_last: forward, cross-entropy, backward and a fused optimizer.

Every benchmark of a whole model builds its sides, its step and its check here.
"""

import copy
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastreg.bench.case import OURS, TOLERANCE, Benchmark, Group, Run, Settings, Target, Work, WrongResult
from fastreg.pipeline.models import build_model
from fastreg.tools.agreement import Step, distances

# The ops behind the layers that fastreg replaces, in both directions. An add is also how autograd sums gradients,
# which no chain does, so it counts only in the forward pass.
_FUSIBLE_OPS = ("batch_norm", "relu", "threshold", "hardtanh", "dropout", "max_pool")
_ADDS = ("aten::add", "aten::add_")
_HEAP_PER_INPUT_BYTE = 500  # a few steps' worth of activations


def _page_in_heap(size: int) -> None:
    """glibc's heap goes on growing for many steps, and faults would land on whichever op came to a new page."""
    _ = [torch.ones(size // 32, dtype=torch.uint8) for _ in range(32)]


def _is_fusible(event: Any) -> bool:
    fusible = False
    while event is not None:
        fusible |= event.name.startswith("aten::") and any(op in event.name for op in _FUSIBLE_OPS)
        fusible |= event.cpu_parent is None and event.name in _ADDS
        event = event.cpu_parent
    return fusible


def _fusible_share(step: Run) -> str:
    """The share of a stock step's CPU time that goes to activations, BatchNorm, residual adds, dropout and pools."""
    profiles = []
    for _ in range(4):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step()
        profiles.append([(_is_fusible(event), event.self_cpu_time_total) for event in profile.events()])
    # The first step also sets up the optimizer. Of the rest, each op's fastest call is the one without page faults.
    calls = [min(repeats) for repeats in zip(*profiles[1:], strict=True)]
    return f"{sum(time for fusible, time in calls if fusible) / sum(time for _, time in calls):.0%}"


def training_step(
    forward: Callable[[Tensor], Tensor],
    batch: Callable[[], Tensor],
    labels: Tensor,
    optimizer: torch.optim.Optimizer,
    autocast: bool,
) -> Run:
    """The run returns its loss. The classes are the logits' last axis."""

    def step() -> Tensor:
        optimizer.zero_grad()
        # A CUDA graph cannot hold autocast's cache.
        with torch.autocast(labels.device.type, torch.bfloat16, enabled=autocast, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(forward(batch()).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def as_run_by(side: str, model: Module, backend: str | None, mode: str | None = None) -> Callable[..., Any]:
    """The forward of a stock model on one side: "eager", "compile" (Inductor), "convert" alone, or fastreg's own,
    which is converted and then compiled with `backend` if there is one. `mode` is Inductor's."""
    import fastreg.fusion.compile  # registers the backend where fastreg is not installed

    if side in (OURS, "convert"):
        fastreg.convert(model)
    backend = {OURS: backend, "convert": None, "eager": None, "compile": "inductor"}[side]
    # torch.compile tells no backend of the default mode, so fastreg's would leave Inductor out.
    how: Any = {"options": {"triton.cudagraphs": False}} if mode == "default" else {"mode": mode}
    return torch.compile(model, backend=backend, **how, dynamic=False, fullgraph=True) if backend else model


def check_step(model: Module, forward: Callable[..., Any], inputs: tuple, autocast: bool) -> dict[str, float]:
    """Hold fastreg's step against stock's. Where they differ, stock may be the less accurate, so float64 decides.

    Gradients have a wider bound: rounding flips some gates and pool winners, and every flip changes a gradient wholly.
    """
    bound = 10 * TOLERANCE[torch.bfloat16 if autocast else next(model.parameters()).dtype]

    def too_far(found: dict[str, float]) -> list[str]:
        return [what for what, gap in found.items() if not gap <= (bound**0.5 if what == "gradients" else bound)]

    state = copy.deepcopy(model.state_dict())
    for layer in model.modules():  # an untrained network amplifies rounding at each ReLU after a norm of mean zero
        if isinstance(layer, torch.nn.BatchNorm2d) and layer.affine:
            torch.nn.init.ones_(layer.bias)
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        step = Step(model, inputs, {})
        ours = step.on_fastreg(forward)
        found = distances(ours, step.on_torch(forward))
        if too_far(found):
            with step.in_float64():
                found = distances(ours, step.on_torch(forward))
    model.load_state_dict(state)
    if wrong := too_far(found):
        raise WrongResult(f"the {wrong[0]} differ from stock torch's by {found[wrong[0]]:.3g} of their norm")
    return found


def training_work(
    settings: Settings,
    stock: Module,
    x: Tensor,
    optimizer: Callable[..., torch.optim.Optimizer],
    backend: str | None,
    autocast: bool = False,
    mode: str | None = None,
) -> Work:
    """fastreg's model is a converted copy of `stock`, compiled with `backend` if there is one.

    x is a batch of images, of vectors or of tokens, and the model gives logits for ten classes or more.
    """
    device, dtype = settings.device, torch.float32 if autocast else settings.dtype
    layout = torch.channels_last if x.dim() == 4 else torch.preserve_format
    stock.to(device, dtype, memory_format=layout)  # type: ignore[call-overload]
    x = x.to(device, dtype if x.is_floating_point() else x.dtype, memory_format=layout)  # type: ignore[call-overload]
    with torch.no_grad():
        labels = torch.randint(10, stock(x).shape[:-1], device=device)
    models = {side: copy.deepcopy(stock) for side in (OURS, "eager", *["compile"] * settings.compile)}
    forwards = {side: as_run_by(side, model, backend, mode) for side, model in models.items()}
    runs = {
        side: training_step(forwards[side], lambda: x, labels, optimizer(model.parameters(), fused=True), autocast)
        for side, model in models.items()
    }
    check = partial(check_step, models[OURS], forwards[OURS], (x,), autocast)
    notes = {}
    if device.type == "cpu":
        keeps_memory = "MALLOC_TRIM_THRESHOLD_" in os.environ
        if keeps_memory:
            _page_in_heap(_HEAP_PER_INPUT_BYTE * x.nbytes)
        notes["Share of stock step"] = _fusible_share(runs["eager"])
        notes["malloc"] = "keeps memory" if keeps_memory else "default"
    return Work(runs, check, notes=notes, capturable=False)


def reference_cnn(autocast: bool, settings: Settings) -> Work:
    model = build_model(torch.nn)
    for layer in model.children():
        if isinstance(layer, torch.nn.ReLU):
            layer.inplace = True
    adam = partial(torch.optim.Adam, lr=1e-4, eps=1e-7)
    return training_work(settings, model, torch.rand(128, 1, 28, 28), adam, None, autocast)


def torchvision_model(name: str, batch: int, settings: Settings) -> Work:
    import torchvision

    sgd = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
    return training_work(settings, torchvision.models.get_model(name), torch.randn(batch, 3, 224, 224), sgd, "fastreg")


def _torchvision_group(name: str, title: str, batch: int, target: float) -> Group:
    case = Benchmark(f"batch {batch} at 224x224", partial(torchvision_model, name, batch))
    return Group(name, f"{title} training step", [case], [Target(target)], ["torchvision"])


GROUPS = [
    Group(
        "reference_cnn",
        "Reference CNN training step",
        [
            Benchmark("no autocast", partial(reference_cnn, False)),
            Benchmark("bfloat16 autocast", partial(reference_cnn, True)),
        ],
        [
            Target(2, cases="no autocast"),
            Target(2.5, cases="bfloat16"),
            Target(2.5, cases="no autocast", quantity="saved_bytes"),
            Target(2.5, peers=("eager",), cases="no autocast", quantity="saved_bytes"),
        ],
    ),
    _torchvision_group("mobilenet_v2", "MobileNetV2", 16, 1.3),
    _torchvision_group("densenet121", "DenseNet-121", 8, 1.15),
    _torchvision_group("resnet18", "ResNet-18", 16, 1.05),
]
