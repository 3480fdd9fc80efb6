"""Whole training steps, each side in a process of its own: python -m benchmarks.models NAME..."""

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import cnns, unets
from benchmarks.native import ROOT
from fastreg.bench import measure, report
from fastreg.bench.case import OURS, Group, Settings, Target
from fastreg.bench.groups.models import as_run_by, check_step
from fastreg.pipeline.allocator import keep_freed_memory
from fastreg.tools.timing import saved_bytes

RESULTS = ROOT / "benchmarks" / "results" / "models"
DEFAULT_HEAP, HEAP_KEPT = "default heap", "heap kept"
_TURN = 0.4  # seconds


def forward_backward(model, forward, inputs, dtype):
    """A step without a loss or an optimizer: backward starts from a fixed gradient for the first output."""
    grads = []

    def step():
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            y = tree_leaves(forward(*inputs))[0]
        if not grads:
            grads.append(torch.randn_like(y))
        y.backward(grads)

    return step


class Model(NamedTuple):
    title: str
    build: Callable  # gives the stock model, in training mode, and a tuple of its inputs
    targets: tuple[Target, ...]
    dtype: torch.dtype = torch.float32  # bfloat16 means autocast
    backend: str | None = None  # what compiles fastreg's side, after `convert`
    step: Callable = forward_backward
    requires: tuple[str, ...] = ()


def transformer_encoder():
    layer = torch.nn.TransformerEncoderLayer(128, 8, 512, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2), (torch.randn(32, 256, 128),)


def hub_model(name, batch, length, **config):
    """The body of a model from the hub, on full sequences."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, use_cache=False, **config).train()
    return model, (torch.randint(model.config.vocab_size, (batch, length)),)


_MINILM, _DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
_minilm, _distilgpt2 = partial(hub_model, _MINILM, 16, 256), partial(hub_model, _DISTILGPT2, 2, 1024)
_from_hub = partial(Model, requires=("transformers",))

MODELS = {
    "transformer_encoder": Model("nn.TransformerEncoder, width 128, 32×256", transformer_encoder, (Target(2.5),)),
    "minilm": _from_hub("all-MiniLM-L6-v2, 16×256", _minilm, (Target(1.35),)),
    "minilm_bfloat16": _from_hub("all-MiniLM-L6-v2, 16×256", _minilm, (Target(2.2),), torch.bfloat16),
    "distilgpt2": _from_hub("distilgpt2's body, 2×1,024", _distilgpt2, (Target(), Target(quantity="saved_bytes"))),
    "distilgpt2_bfloat16": _from_hub(
        "distilgpt2's body, 2×1,024", _distilgpt2, (Target(2.3), Target(3, quantity="saved_bytes")), torch.bfloat16
    ),
}


def _cnn(name, network, layout):
    title = f"{network.title}, {network.batch}×{network.side}², {str(layout).split('.')[1].removesuffix('_format')}"
    build, step = partial(cnns.build, name, network, layout), partial(cnns.step, network)
    requires = (network.source,) * (network.source != "reference")
    return Model(title, build, (Target(network.target),), backend=network.backend, step=step, requires=requires)


for _name, _network in (cnns.TUNED | cnns.UNTUNED).items():
    MODELS[_name] = _cnn(_name, _network, torch.channels_last)
    MODELS[f"{_name}_contiguous"] = _cnn(_name, _network, torch.contiguous_format)
    if _name in cnns.TUNED:
        MODELS[f"{_name}_bfloat16"] = MODELS[_name]._replace(dtype=torch.bfloat16, targets=(Target(),))

_UNET_TARGETS = (Target(1.3, peers=("eager",)), Target(1, peers=("compile",)))
for _name, _title, _source in (
    ("dynunet", "MONAI's DynUNet, 2×32×40²", "monai"),
    ("denoiser", "diffusers' UNet2DModel, 32×32²", "diffusers"),
):
    for _suffix, _layout in (("", "channels_last"), ("_contiguous", "contiguous")):
        _build_unet = partial(getattr(unets, _name), not _suffix)
        _row = Model(f"{_title}, {_layout}", _build_unet, _UNET_TARGETS, backend="fastreg", requires=(_source,))
        MODELS[f"{_name}{_suffix}"] = _row
        MODELS[f"{_name}{_suffix}_converted"] = _row._replace(
            title=f"{_row.title}, by convert alone", targets=(Target(),), backend=None
        )

_step = None  # in a side's process


def _build(row, side):
    torch.manual_seed(0)
    model, inputs = row.build()
    return model, as_run_by(side, model, row.backend), inputs


def prepare(name, side):
    """Take the first step, which compiles, and count what it saves. fastreg's is first held against stock's."""
    global _step
    row = MODELS[name]
    built = _build(row, side)
    if side == OURS:
        check_step(*built, row.dtype == torch.bfloat16)
    _step = row.step(*built, row.dtype)
    return saved_bytes(_step)


def take_turn():
    """The seconds of each step. A short step is slow just after a process wakes, so the first of several is dropped."""
    times, start = [], perf_counter()
    while (now := perf_counter()) - start < _TURN:
        _step()
        times.append(perf_counter() - now)
    return times[1:] or times


def _process():
    """Forked from a server that has only imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torchvision", "timm"])
    return ProcessPoolExecutor(1, context)


def _median_seconds(processes, rounds):
    """The sides take turns, so that a change in the machine's speed affects them all alike.

    The first round is not counted: in it the heap grows to the size that it keeps.
    """
    turns = [{side: each.submit(take_turn).result() for side, each in processes.items()} for _ in range(1 + rounds)]
    return {side: statistics.median(time for turn in turns[1:] for time in turn[side]) for side in processes}


def run(name, sides, rounds):
    """A case with glibc's default settings, and then one in the same processes with the heap kept."""
    with ExitStack() as stack:
        processes = {side: stack.enter_context(_process()) for side in sides}
        prepared = {side: process.submit(prepare, name, side) for side, process in processes.items()}
        saved = {side: future.result() for side, future in prepared.items()}
        seconds = {DEFAULT_HEAP: _median_seconds(processes, rounds)}
        for process in processes.values():
            process.submit(keep_freed_memory).result()
        seconds[HEAP_KEPT] = _median_seconds(processes, rounds)
    unused = {"copy_seconds": None, "ceiling_share": None, "notes": {}}
    cases = [{"name": case, "seconds": times, "saved_bytes": saved, **unused} for case, times in seconds.items()]
    row = MODELS[name]
    group = Group(name, row.title, (), [target._replace(cases=DEFAULT_HEAP) for target in row.targets], row.requires)
    return measure.group_result(group, measure.conditions(Settings(dtype=row.dtype), {}), cases)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=5, help="the timed turns of each side")
    parser.add_argument("--no-compile", action="store_true", help="leave out Inductor, and record nothing")
    parser.add_argument("--convert", action="store_true", help="also time `convert` alone, and record nothing")
    arguments = parser.parse_args()
    if tuned := [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES", "THP_MEM_ALLOC"))]:
        parser.error(f"these runs are for the allocator's default settings: unset {', '.join(tuned)}")
    sides = [OURS, "eager", *["compile"] * (not arguments.no_compile), *["convert"] * arguments.convert]
    for name in arguments.names:
        result = run(name, sides, arguments.rounds)
        print(result["title"], report.case_table(result), sep="\n", end="\n\n", flush=True)
        if not (arguments.no_compile or arguments.convert):
            RESULTS.mkdir(exist_ok=True)
            text = json.dumps(result, indent=1, ensure_ascii=False)
            (RESULTS / f"{name}.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
