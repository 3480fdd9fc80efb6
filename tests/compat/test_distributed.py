"""SyncBatchNorm, DDP and FSDP on two loopback ranks. The scenarios are in ranks.py."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.compat import ranks
from tests.compat.processes import start


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "TRITON_INTERPRET": "1"}
    processes = [start(ranks.__file__, rank, folder, CUDA_VISIBLE_DEVICES="", **environment) for rank in range(2)]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda process: process.communicate()[0], processes))


@pytest.mark.parametrize("name", ranks.SCENARIOS)
def test_two_ranks_match_one_process(name, outputs):
    assert all(f"passed {name}\n" in output for output in outputs), "\n".join(outputs)
