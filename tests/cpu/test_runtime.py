"""Compiling, caching and loading Numba kernels."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fastreg_kernels.cpu import cache, runtime, target

ROOT = Path(__file__).parents[2]


def fill(value):
    def body(begin, end, a):
        for i in range(begin, end):
            a.out[i] = value

    return body


def launch(value):
    """As in a new process: nothing is remembered but what is on disk."""
    out = torch.zeros(5)
    runtime.kernel(fill)(value).bind(out=out).run(5)
    return out.tolist()


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTREG_CACHE_DIR", str(tmp_path))
    calls, real = [], runtime._compile
    monkeypatch.setattr(runtime, "_compile", lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def test_each_variant_compiles_once(compilations):
    assert [launch(1.0), launch(2.0), launch(1.0)] == [[1] * 5, [2] * 5, [1] * 5]
    assert len(compilations) == 2


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: b"", lambda data: data[:-1] + b"\xff"])
def test_a_damaged_entry_is_replaced(compilations, tmp_path, damage):
    launch(1.0)
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert launch(1.0) == launch(1.0) == [1] * 5
    assert len(compilations) == 2


def test_nowhere_to_write(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    monkeypatch.setenv("FASTREG_CACHE_DIR", str(tmp_path / "file"))
    assert launch(3.0) == [3] * 5


def test_racing_writers_leave_one_whole_entry(compilations, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        found = set(pool.map(lambda _: cache.fetch(__name__, "variant", lambda: b"code" * 10**5), range(64)))
    assert found == {b"code" * 10**5}
    assert len(list((tmp_path / "kernels").iterdir())) == 1


def test_an_upgrade_or_another_processor_compiles_again(compilations, monkeypatch):
    launch(1.0)
    monkeypatch.setattr(cache.numba, "__version__", "next")
    launch(1.0)
    monkeypatch.setattr(target, "NAME", "another")
    launch(1.0)
    assert len(compilations) == 3


def test_the_key_covers_every_module_that_a_kernel_imports():
    script = "import sys, {0}; print(*(name for name in sys.modules if name.startswith('fastreg_kernels.cpu.')))"
    module = "fastreg_kernels.cpu.chain"
    imported = subprocess.check_output([sys.executable, "-c", script.format(module)], cwd=ROOT / "kernels", text=True)
    hashed = cache._sources(f"{module}.forward_kernel") + cache._sources(f"{module}.backward_kernel")
    texts = [cache._source(name) for name in imported.split() if name != module]
    assert len(texts) > 15
    assert all(text and text in hashed for text in texts)


def test_a_kernel_that_can_raise_is_refused(compilations):
    def strided():
        def body(begin, end, a):
            for i in range(begin, end, a.step):
                a.out[i] = 1.0

        return body

    with pytest.raises(TypeError, match="can raise"):
        runtime.kernel(strided)().bind(out=torch.zeros(5), step=2)


@pytest.mark.skipif("+avx2" not in target.FEATURES, reason="needs an x86 processor")
def test_code_for_avx2():
    script = """
import torch, fastreg
from fastreg.ops.chain import Chain
from fastreg_kernels.cpu import target
from tests.ops.oracle import check_chain
assert not target.HAS_MASKS
with fastreg.backend("numba"):
    chain = Chain(norm="batch", post="relu", noise="dropout", amount=0.3, window=3, padding=1)
    check_chain(chain, torch.randn(3, 5, 9, 37, dtype=torch.bfloat16))
"""
    environment = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "PYTHONPATH": "kernels"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | environment, check=True)
