"""Times fine-tuning steps with and without the compile backend: python -m benchmarks.finetuning [NAME...]

Run it twice: the first run also compiles the kernels, which are then cached.
"""

import argparse
import itertools
import statistics
import time
from functools import partial

import torch

from fastreg.pipeline import allocator, data, settings
from fastreg.pipeline.processes import Group
from fastreg.pipeline.trainer import Trainer
from fastreg.tools.timing import rounds

CPU = torch.device("cpu")
NETWORKS = ["mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k", "resnet18.a1_in1k", "vit_tiny_patch16_224"]
SIDES = {"torch": {"impl": "torch"}, "converted": {"compile": "off"}, "compiled": {"compile": "on"}}


def step(trainer, losses, side):
    losses[side] = trainer.run_steps(1)["train_loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS, metavar="NAME")
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5, help="how many steps each side takes, in turns")
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    allocator.keep_freed_memory()
    dataset = data.load("sample")
    images, labels = dataset.train.take(slice(64))
    colour = images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
    dataset = data.Dataset(split := data.Split(colour, labels), split, dataset.names, dataset.levels, 1 / 255)

    for network, precision in itertools.product(arguments.networks, arguments.precisions):
        common = {"model": f"timm/{network}", "precision": precision, "batch_size": arguments.batch_size}
        common |= {"dropout": 0, "augment": "none", "schedule": "inverse"}
        runs, starts, losses = {}, {}, {}
        for side, flags in SIDES.items():
            start = time.perf_counter()
            trainer = Trainer(settings.resolve(common | flags, CPU), dataset, Group(CPU))
            starts[side], runs[side] = time.perf_counter() - start, partial(step, trainer, losses, side)
        with torch.compiler.set_stance("fail_on_recompile"):
            turns = list(rounds(runs, CPU, 0, arguments.rounds, slow=0))
        if not max(losses.values()) < 1.05 * min(losses.values()):
            raise SystemExit(f"the sides do not learn alike: their last losses are {losses}")
        times = ", ".join(f"{side} {1e3 * statistics.median(turn[side][0] for turn in turns):.0f} ms" for side in runs)
        print(
            f"{network}, {precision}: {times}; compiling {starts['compiled'] - starts['converted']:.1f} s", flush=True
        )
        torch.compiler.reset()


if __name__ == "__main__":
    main()
