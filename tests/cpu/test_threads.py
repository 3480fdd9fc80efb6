"""The Numba kernels as guests on torch's thread pool."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fastreg
from fastreg import nn
from fastreg_kernels.cpu import runtime
from tests.support import LAYOUTS


@pytest.fixture(autouse=True)
def _numba():
    threads = torch.get_num_threads()
    with fastreg.backend("numba"):
        yield
    torch.set_num_threads(threads)


def step(x, *layers):
    x = x.detach().requires_grad_()
    y = nn.Sequential(nn.BatchNorm2d(x.shape[1]), *layers)(x)
    return y.detach(), *torch.autograd.grad(y, x, x.detach().flip(0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_thread_count_is_kept_and_changes_no_bit(layout):
    x, results = torch.randn(16, 6, 70, 70).contiguous(memory_format=layout), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        results.append((*step(x), nn.Dropout()(x), nn.GaussianNoise(1.0)(x)))
        assert torch.get_num_threads() == threads
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


WORK = {
    "norm": lambda x: step(x),
    "frozen norm": lambda x: nn.BatchNorm2d(x.shape[1]).eval()(x),
    "pool": lambda x: nn.Sequential(nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2))(x),
    "dropout": nn.Dropout(),
    "drop block": nn.DropBlock2d(0.1, 3),
    "penalty": lambda x: fastreg.penalty(x, 1),
    "mixing": lambda x: fastreg.augment.MixUp(2)(x, torch.zeros(len(x), dtype=torch.int64)),
    "augmentation": lambda x: fastreg.augment.ImageAugment(30)(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 3, 1200, 1200), (32, 3, 224, 224), (1, 64, 224, 224)])
@pytest.mark.parametrize("name", WORK)
def test_there_are_tasks_for_64_cores(name, shape, layout, monkeypatch):
    busy, real = [], runtime.parallel_for

    def parallel_for(begin, tasks, grain, *kernel):
        longest = -(-tasks // min(64, -(-tasks // grain)))  # as torch divides them
        busy.append(tasks / (64 * longest))
        return real(begin, tasks, grain, *kernel)

    monkeypatch.setattr(runtime, "parallel_for", parallel_for)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    with fastreg.backend("numba"):
        WORK[name](torch.ones(shape).contiguous(memory_format=layout))
    finishes = 2 * (name == "norm")  # one short step in each direction adds up the partial sums
    assert sum(share < 0.7 for share in busy) <= finishes and max(busy) >= 0.7


class ThreadsStarted(torch.utils.data.Dataset):
    """In a worker, which torch limits to one thread: a result, and how many threads computing it started."""

    def __init__(self, x):
        self.x = x

    def __len__(self):
        return 2

    def __getitem__(self, index):
        before = len(os.listdir("/proc/self/task"))
        y = nn.BatchNorm2d(6)(self.x)  # torch refuses backward after a fork if it has a GPU, or has ever faked one
        return y.detach(), len(os.listdir("/proc/self/task")) - before


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts Linux threads")
def test_forked_workers_run_on_one_thread_after_the_parent_used_two():
    torch.set_num_threads(2)
    x = torch.randn(16, 6, 70, 70)
    expected = step(x)[0]
    loader = torch.utils.data.DataLoader(ThreadsStarted(x), None, num_workers=2, multiprocessing_context="fork")
    results = list(loader)
    assert [(torch.equal(y, expected), started) for y, started in results] == [(True, 0)] * 2


def test_python_threads():
    inputs = [torch.randn(16, 6, 50 + i, 50) for i in range(4)] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(step, inputs))
    torch.testing.assert_close(results, [step(x) for x in inputs], rtol=0, atol=0)
