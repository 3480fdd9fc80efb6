"""Times the reference recipe end to end against stock pipelines: python -m benchmarks.training [--out FILE]

Each pipeline shuffles, gathers, augments and trains on the same number of batches, in turns.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import InterpolationMode, v2

from fastreg.bench import measure
from fastreg.bench.case import Settings
from fastreg.bench.groups.models import training_step
from fastreg.pipeline import allocator, data, settings
from fastreg.pipeline.models import build_model
from fastreg.pipeline.processes import Group
from fastreg.pipeline.trainer import Trainer
from fastreg.tools.timing import time_interleaved

CPU, BATCH = torch.device("cpu"), 128


def fit(model, optimizer, batches, precision="float32"):
    steps = (
        training_step(model, images.detach, labels, optimizer, precision == "bfloat16") for images, labels in batches
    )
    return statistics.fmean(step().item() for step in steps)


def ours(dataset, steps, precision):
    trainer = Trainer(settings.resolve({"precision": precision}, CPU), dataset, Group(CPU))

    def run():
        trainer.history.append(trainer.run_steps(steps))  # the history's length seeds the next shuffle
        return trainer.history[-1]["train_loss"]

    return run


def warp(images):
    """The recipe's rotation, shifts, zooms and flip, in one grid_sample."""
    angle, shift_x, shift_y, zoom_x, zoom_y, flip = torch.rand(6, len(images)) * 2 - 1
    cos, sin = torch.cos(angle * math.radians(40)), torch.sin(angle * math.radians(40))
    zoom_x, zoom_y = (1 + 0.2 * zoom_x) * flip.sign(), 1 + 0.2 * zoom_y
    rows = [cos * zoom_x, -sin * zoom_y, 0.2 * shift_x, sin * zoom_x, cos * zoom_y, 0.2 * shift_y]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def tuned_stock(dataset, steps, precision):
    """channels_last, fused Adam, batched augmentation, and the same route for the dense layer as ours."""
    model, (images, labels) = build_model(torch.nn), dataset.train
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-7, fused=True)

    def run():
        order = torch.randperm(len(labels))[: steps * BATCH].split(BATCH)
        return fit(model, optimizer, ((warp(images[rows] / 255), labels[rows]) for rows in order), precision)

    return run


class PerImage(Dataset):
    def __init__(self, split):
        self.images, self.labels = split
        affine = v2.RandomAffine(40, (0.1, 0.1), (0.8, 1.2), interpolation=InterpolationMode.BILINEAR)
        self.transform = v2.Compose([v2.ToDtype(torch.float32, scale=True), affine, v2.RandomHorizontalFlip()])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.images[index]), self.labels[index]


def usual_stock(dataset, steps, workers):
    """torchvision transforms in a DataLoader, the default layout and the default Adam."""
    model, images = build_model(torch.nn).to(memory_format=torch.contiguous_format), PerImage(dataset.train)
    model.dense.__class__ = torch.nn.Linear
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-7)
    sampler = RandomSampler(images, num_samples=steps * BATCH)
    loader = DataLoader(images, BATCH, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)
    return lambda: fit(model, optimizer, loader)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion-mnist", choices=data.NAMED)
    parser.add_argument("--steps", type=int, default=16, help="batches in each turn")
    parser.add_argument("--seconds", type=float, default=35, help="how long to keep taking turns")
    parser.add_argument("--default-malloc", action="store_true", help="leave glibc's allocator as it is, for all")
    parser.add_argument("--out", type=Path, help="write the results here as JSON")
    arguments = parser.parse_args(argv)

    dataset, steps = data.load(arguments.data), arguments.steps
    if not arguments.default_malloc:
        allocator.keep_freed_memory()
    torch.manual_seed(0)
    runs = {f"usual stock, {workers} workers": usual_stock(dataset, steps, workers) for workers in (0, 2)}
    for precision in sorted({"float32", settings.resolve({"precision": "auto"}, CPU).precision}):
        runs[f"tuned stock, {precision}"] = tuned_stock(dataset, steps, precision)
        runs[f"fastreg, {precision}"] = ours(dataset, steps, precision)

    losses = {name: run() for name, run in runs.items()}  # this also warms each one up
    if not max(losses.values()) < 1.15 * min(losses.values()):
        raise SystemExit(f"the pipelines do not learn alike: their first losses are {losses}")
    seconds = time_interleaved(runs, CPU, arguments.seconds)
    step_ms = {name: round(1e3 * taken / steps, 2) for name, taken in seconds.items()}
    for name, taken in step_ms.items():
        print(f"{name:24} {taken:7.1f} ms a step, {taken * (len(dataset.train.labels) // BATCH) / 1e3:6.1f} s an epoch")
    if arguments.out:
        conditions = measure.conditions(Settings(CPU, torch.float32, False, False), {})
        options = {name: value for name, value in vars(arguments).items() if name != "out"}
        result = {"format": 1, "conditions": conditions, "options": options, "losses": losses, "step_ms": step_ms}
        arguments.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
