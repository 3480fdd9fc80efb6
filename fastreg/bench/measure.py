"""Checks and times cases, and keeps the results as data."""

import importlib.metadata
import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastreg.bench.case import OURS, Benchmark, Group, Run, Settings, Work
from fastreg.bench.timer import graphed
from fastreg.tools import machine
from fastreg.tools.timing import saved_bytes, time_interleaved

FORMAT_VERSION = 1
Record = dict[str, Any]
Ceiling = Mapping[int, float]  # GB/s, by the fewest bytes of traffic that it holds for


class Prepared(NamedTuple):
    name: str
    work: Work
    runs: Mapping[str, Run]  # what gets timed: the work's runs, and a copy of the same bytes
    saved_bytes: dict[str, int]


def missing_packages(group: Group) -> list[str]:
    return [package for package in group.requires if importlib.util.find_spec(package) is None]


def _copy(traffic: int, device: torch.device) -> Run:
    """Reads and writes this many bytes in all, between buffers that are already paged in."""
    source, target = torch.ones(traffic // 8, device=device), torch.ones(traffic // 8, device=device)
    return lambda: target.copy_(source)


def prepare(case: Benchmark, settings: Settings) -> Prepared:
    """Build the case, check it and warm every run up."""
    torch.compiler.reset()  # past a few shapes of one function, Dynamo would stop compiling it
    torch.manual_seed(0)
    work = case.build(settings)
    work.check()
    saved = {name: saved_bytes(run) for name, run in work.runs.items()}
    runs = {**work.runs, "copy": _copy(work.traffic, settings.device)} if work.traffic else work.runs
    if settings.cuda_graphs and work.capturable:
        runs = {name: graphed(run) for name, run in runs.items()}
    return Prepared(case.name, work, runs, saved)


def ceiling_share(traffic: int, seconds: float, ceiling: Ceiling) -> float | None:
    sizes = [size for size in ceiling if size <= traffic]
    return traffic / seconds / 1e9 / ceiling[max(sizes)] if sizes and traffic else None


def time_case(case: Prepared, device: torch.device, seconds: float, ceiling: Ceiling) -> Record:
    work, times = case.work, time_interleaved(case.runs, device, seconds)
    return {
        "name": case.name,
        "copy_seconds": times.pop("copy", None),
        "seconds": times,
        "saved_bytes": case.saved_bytes,
        "traffic_bytes": work.traffic,
        "ceiling_share": ceiling_share(work.traffic, times[OURS], ceiling),
        "notes": dict(work.notes),
    }


def conditions(settings: Settings, ceiling: Ceiling) -> Record:
    """The settings, hardware and versions that results depend on."""
    return {
        "device": settings.device.type,
        "dtype": str(settings.dtype).removeprefix("torch."),
        "cuda_graphs": settings.cuda_graphs,
        "torch_huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "backend": os.environ.get("FASTREG_BACKEND") or "auto",
        "cpu": machine.cpu_name(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(settings.device) if settings.device.type == "cuda" else None,
        "ceiling_gb_per_second": {str(size): rate for size, rate in ceiling.items()},
        "versions": machine.versions(),
    }


def variant(conditions: Record) -> list[str]:
    """How the conditions differ from the default ones."""
    defaults = {"device": "cpu", "dtype": "float32", "backend": "auto"}
    changed = [conditions[key] for key, default in defaults.items() if conditions[key] != default]
    return changed + [key for key in ("cuda_graphs", "torch_huge_pages") if conditions[key]]


def group_result(group: Group, conditions: Record, cases: Sequence[Record]) -> Record:
    peer_versions = {package: importlib.metadata.version(package) for package in group.requires}
    return {
        "format_version": FORMAT_VERSION,
        "group": group.name,
        "title": group.title,
        "targets": [target._asdict() for target in group.targets],
        "conditions": {**conditions, "versions": conditions["versions"] | peer_versions},
        "cases": list(cases),
    }


def save(result: Record, folder: Path) -> Path:
    path = folder / ".".join([result["group"], *variant(result["conditions"]), "json"])
    path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    return path
