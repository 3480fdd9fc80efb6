import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.pipeline.toy import SUBPROCESS, same_weights

RANKS = 3  # with two, every order of summing gradients gives the same bits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def test_ranks_differ_in_noise_agree_on_stopping_and_resume_exactly(toy):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node", str(RANKS), "--master-addr", "127.0.0.1", "--master-port", str(port)]
    flags = [*toy, "--batch-size", "18", "--epochs", "60", "--lr", "0.05", "--early-stopping", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "tests.pipeline.rank", *flags],
        env=SUBPROCESS | {"GLOO_SOCKET_IFNAME": "lo", "FASTREG_BACKEND": "torch"},  # or each rank would compile
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    first, *others = (torch.load(f"rank-{rank}.pt") for rank in range(RANKS))

    metrics = json.loads(Path("unbroken/metrics.json").read_text())
    assert metrics["processes"] == RANKS
    assert 1 < len(metrics["history"]) < 60
    assert done.stdout.count("Stopped early") == 2  # once for each finished run
    assert first["statuses"] == [0, 1, 130, 0]
    assert first["writes"]
    assert len({index for rank in (first, *others) for index in rank["indices"].tolist()}) == 18
    for other in others:
        assert other["statuses"] == first["statuses"]
        assert not other["writes"]
        assert not other["mask"].equal(first["mask"])
        assert not other["augmented"].equal(first["augmented"])
        assert other["weight"].equal(first["weight"])
    assert same_weights(torch.load("unbroken/weights.pt"), torch.load("broken/weights.pt"))
