"""Processes in which the CPU kernels cannot be had, or have less to build on."""

import ctypes
import importlib
import sys

import numba
import pytest
import torch

from fastreg_kernels import cpu, torch_internals
from fastreg_kernels.cpu import support

obstacle = support.obstacle.__wrapped__  # without its cache


@pytest.fixture
def fresh_threads(monkeypatch):
    monkeypatch.setattr(cpu, "threads", importlib.import_module("fastreg_kernels.cpu.threads"))
    monkeypatch.delitem(sys.modules, "fastreg_kernels.cpu.threads")


def test_disabled_jit(monkeypatch):
    assert obstacle() is None
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert "NUMBA_DISABLE_JIT" in obstacle()


def test_numba_does_not_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert "Numba cannot be imported" in obstacle()


def test_the_library_need_not_lie_in_torchs_folder(fresh_threads, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert obstacle() is None


@pytest.mark.parametrize("lacking", ["library", "symbol"])
def test_no_thread_pool(fresh_threads, monkeypatch, tmp_path, lacking):
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda _: load(str(tmp_path / "absent")) if lacking == "library" else object())
    assert "torch_parallel_for was not found" in obstacle()


def test_allocation_without_torchs_private_name(monkeypatch):
    monkeypatch.delattr(sys.modules["torch._C._dynamo.guards"], "_empty_strided_cpu")
    module = importlib.util.module_from_spec(torch_internals.__spec__)
    torch_internals.__spec__.loader.exec_module(module)
    with torch.device("meta"):
        made = module.empty_strided_cpu((2, 3), (1, 2), torch.bfloat16)
    assert (made.shape, made.stride(), made.dtype, made.device.type) == ((2, 3), (1, 2), torch.bfloat16, "cpu")
