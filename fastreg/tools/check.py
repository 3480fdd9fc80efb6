"""`fastreg check`."""

import argparse
import importlib.util
import platform
import sys

import torch

import fastreg
from fastreg.ops import dispatch
from fastreg.tools.probes import PROBES, largest_error


def _devices() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="TEXT", help="only the checks whose name contains one of these")
    parser.add_argument("--device", nargs="+", choices=_devices(), default=_devices(), help="(default: all of them)")


def _versions() -> str:
    versions = [f"fastreg {fastreg.__version__}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("numba", "triton"):
        found = importlib.util.find_spec(package) and importlib.import_module(package).__version__
        versions.append(f"{package} {found or 'not installed'}")
    return ", ".join([*versions, platform.platform(terse=True), platform.machine()])


def _passes(name: str, device: torch.device) -> bool:
    try:
        error, limit = largest_error(PROBES[name], device), PROBES[name].tolerance
        passed, detail = error <= limit, f"error {error:.1e}, limit {limit:.1e}"
    except Exception as failure:  # a kernel that does not compile here must not hide the others
        passed, detail = False, f"{type(failure).__name__}: {failure}"
    print(f"  {'ok' if passed else 'FAILED':6}  {name:{max(map(len, PROBES))}}  {detail}", flush=True)
    return passed


def run(arguments: argparse.Namespace) -> int:
    names = [name for name in PROBES if any(text in name for text in arguments.names or [""])]
    if not names:
        print(f"fastreg check: no check has such a name; they are: {'; '.join(PROBES)}", file=sys.stderr)
        return 2
    print(_versions())
    results = []
    for device in map(torch.device, arguments.device):
        backend, reason = dispatch.route(torch.empty(0, device=device))
        model = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
        print(f"{device} ({model}): {backend}" + (f", as {reason}; no kernel to check" if reason else ""), flush=True)
        if not reason:
            with dispatch.backend(backend):
                results += [_passes(name, device) for name in names]
    print(f"{sum(results)} of {len(results)} checks passed")
    return 0 if results and all(results) else 1
