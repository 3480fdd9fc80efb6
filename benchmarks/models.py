"""Whole models, each side in its own process, with glibc's default settings: python -m benchmarks.models NAME..."""

import argparse
import json
import multiprocessing
import os
import resource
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
HEAP_KEPT = "heap kept"
_SETTLING_STEPS = 3  # untimed, while the heap grows to the size that it keeps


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
    # For processors without bfloat16 instructions, where a whole step takes torch minutes.
    "minilm_layer_bfloat16": _from_hub(
        "One layer of all-MiniLM-L6-v2, 4×256",
        partial(hub_model, _MINILM, 4, 256, num_hidden_layers=1),
        (Target(),),
        torch.bfloat16,
    ),
    "distilgpt2_layer_bfloat16": _from_hub(
        "One layer of distilgpt2, 1×256",
        partial(hub_model, _DISTILGPT2, 1, 256, n_layer=1),
        (Target(), Target(quantity="saved_bytes")),
        torch.bfloat16,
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


def check(name):
    row = MODELS[name]
    return check_step(*_build(row, OURS), row.dtype == torch.bfloat16)


def prepare(name, side):
    """Take the first step, which compiles, and count what it saves."""
    global _step
    row = MODELS[name]
    _step = row.step(*_build(row, side), row.dtype)
    return saved_bytes(_step)


def time_step():
    """Seconds, and page faults."""
    faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, perf_counter()
    _step()
    return perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults


def _process():
    """Forked from a server that has only imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torchvision", "timm"])
    return ProcessPoolExecutor(1, context)


def _take_turns(processes, rounds):
    """The sides take one step each in turn, so that a change in the machine's speed affects them all alike."""
    samples = {side: [] for side in processes}
    for _ in range(rounds and _SETTLING_STEPS + rounds):
        for side, process in processes.items():
            samples[side].append(process.submit(time_step).result())
    return {side: taken[_SETTLING_STEPS:] for side, taken in samples.items()}


def run(name, sides, rounds, heap_kept=False):
    """The samples of each case, and the bytes that each side saves."""
    with ExitStack() as stack:
        processes = {side: stack.enter_context(_process()) for side in sides}
        prepared = {side: process.submit(prepare, name, side) for side, process in processes.items()}
        saved = {side: future.result() for side, future in prepared.items()}
        cases = {name: _take_turns(processes, rounds)}
        if heap_kept:
            for process in processes.values():
                process.submit(keep_freed_memory).result()
            cases[HEAP_KEPT] = _take_turns(processes, rounds)
    return cases, saved


def _case(name, taken, saved):
    samples, faults = ({side: [pair[i] for pair in pairs] for side, pairs in taken.items()} for i in range(2))
    seconds, faults = ({side: statistics.median(values) for side, values in each.items()} for each in (samples, faults))
    case = {"name": name, "seconds": seconds, "samples": samples, "saved_bytes": saved, "page_faults": faults}
    return case | {"copy_seconds": None, "ceiling_share": None, "notes": {}}


def result_of(name, taken, saved):
    row, cases = MODELS[name], [_case(case, pairs, saved) for case, pairs in taken.items()]
    conditions = measure.conditions(Settings(dtype=row.dtype), {})
    targets = [target._replace(cases=name) for target in row.targets] if len(cases) > 1 else row.targets
    return measure.group_result(Group(name, row.title, (), targets, row.requires), conditions, cases)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=7, help="timed steps of each side")
    parser.add_argument("--no-compile", action="store_true", help="leave out Inductor, and record nothing")
    parser.add_argument("--convert", action="store_true", help="also time `convert` alone, and record nothing")
    parser.add_argument("--record", action="store_true", help="record even without Inductor")
    parser.add_argument("--heap-kept", action="store_true", help="then time again, with glibc keeping freed memory")
    parser.add_argument("--warm", action="store_true", help="only fill the compile caches")
    parser.add_argument("--check", action="store_true", help="only hold fastreg's step against stock's")
    arguments = parser.parse_args()
    if tuned := [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES", "THP_MEM_ALLOC"))]:
        parser.error(f"these runs are for the allocator's default settings: unset {', '.join(tuned)}")
    sides = [OURS, "eager", *["compile"] * (not arguments.no_compile), *["convert"] * arguments.convert]
    for name in arguments.names:
        if arguments.check:
            print(name, check(name))
        elif arguments.warm:
            run(name, [side for side in sides if side != "eager"], 0)
        else:
            result = result_of(name, *run(name, sides, arguments.rounds, arguments.heap_kept))
            print(report.case_table(result), end="\n\n")
            if (arguments.record or not arguments.no_compile) and not arguments.convert:
                RESULTS.mkdir(exist_ok=True)
                text = json.dumps(result, indent=1, ensure_ascii=False)
                (RESULTS / f"{name}.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
