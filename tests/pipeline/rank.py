"""One rank of test_distributed: several `fastreg train` commands in one launch, since launching is the slow part."""

import os
import sys
from unittest import mock

import torch
import torch.distributed as dist

from fastreg.cli import main
from fastreg.pipeline import plots
from fastreg.pipeline.folder import RunFolder
from fastreg.pipeline.trainer import Trainer
from tests.pipeline.toy import DRAWINGS

seen = {}
backward, run_epoch = Trainer._backward, Trainer.run_epoch
init_process_group = dist.init_process_group


def watched_backward(trainer, indices):
    if trainer.history and "indices" not in seen:
        with torch.random.fork_rng():
            seen["mask"] = trainer.model.dropout(torch.ones(100))
            seen["augmented"] = trainer.augment(trainer.train.images[:4])
        seen.update(indices=indices.clone(), weight=trainer.model.dense.weight.detach().clone())
    return backward(trainer, indices)


def interrupted_epoch(trainer, advance):
    if trainer.history:
        raise KeyboardInterrupt
    return run_epoch(trainer, advance)


def train(*flags):
    """Each command's process group gets keys of its own in torchrun's store."""
    store = dist.PrefixStore(str(len(seen.setdefault("statuses", []))), shared_store)
    with mock.patch.object(
        dist, "init_process_group", lambda backend: init_process_group(backend, store=store, rank=rank, world_size=size)
    ):
        seen["statuses"].append(main(["train", *sys.argv[1:], *flags]))


shared_store, rank, size = next(dist.rendezvous("env://"))
with (
    mock.patch.multiple(plots, **dict.fromkeys(DRAWINGS, lambda *_: b"")),
    mock.patch.object(RunFolder, "write", autospec=True, side_effect=RunFolder.write) as write,
):
    with mock.patch.object(Trainer, "_backward", watched_backward):
        train("--out", "unbroken")
    train("--out", "unbroken")
    with mock.patch.object(Trainer, "run_epoch", interrupted_epoch):
        train("--out", "broken")
    train("--out", "broken", "--resume")
torch.save({**seen, "writes": write.call_count}, f"rank-{os.environ['RANK']}.pt")
