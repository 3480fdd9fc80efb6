"""Compares ways to learn rare classes, on imbalanced subsets of Fashion-MNIST: python -m benchmarks.imbalance

Each figure is the accuracy on a test set with equally many images of each class, averaged over two seeds.
"""

import statistics
from dataclasses import replace

import torch
import torch.nn.functional as F

from fastreg.pipeline import allocator, balance, data, settings
from fastreg.pipeline.processes import Group
from fastreg.pipeline.trainer import Trainer

CPU = torch.device("cpu")
TASKS = {  # training images by class
    "T-shirts and shirts": {0: 800, 6: 24},
    "three kinds of shoe": {7: 600, 9: 60, 5: 15},
    "all ten classes": {label: round(300 * 0.03 ** (label / 9)) for label in range(10)},
}
NETWORKS = {
    "vgg": {"recipe": "best", "width": 8, "epochs": 10, "batch_size": 32},
    "reference": {"recipe": "reference", "width": 8, "epochs": 20, "batch_size": 32},
    "resnet18": {"model": "timm/resnet18.a1_in1k", "image_size": 32, "epochs": 4},
}


class WeightedLoss(Trainer):
    def cross_entropy(self, logits, labels):
        counts = self.train.labels.bincount()
        losses = F.cross_entropy(logits, labels, label_smoothing=self.settings.label_smoothing, reduction="none")
        return (losses * (counts.sum() / len(counts) / counts)[labels]).mean()


METHODS = {"as they come": (Trainer, False), "weighted loss": (WeightedLoss, False), "balanced draws": (Trainer, True)}


def subset(split, counts):
    rows = [(split.labels == label).nonzero()[:count, 0] for label, count in counts.items()]
    labels = torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, rows))))
    return data.Split(split.images[torch.cat(rows)].contiguous(memory_format=torch.channels_last), labels)


def accuracy(kind, dataset, **given):
    chosen = settings.resolve({"data": "own.npz", "validation": 0, "compile": "off", **given}, CPU)
    trainer = kind(chosen, dataset, Group(CPU))
    while not trainer.finished:
        trainer.run_epoch()
    return trainer.scores({"held": trainer.test})[1]["held_accuracy"]


def main():
    torch.set_num_threads(1)
    allocator.keep_freed_memory()
    full = data.load("fashion-mnist")
    for network, flags in NETWORKS.items():
        for task, counts in TASKS.items():
            train, test = subset(full.train, counts), subset(full.test, dict.fromkeys(counts, 900 // len(counts)))
            assert balance.is_needed(train.labels)
            dataset = replace(full, train=train, test=test, names=list(map(str, counts)))
            for method, (kind, drawn) in METHODS.items():
                mean = statistics.fmean(accuracy(kind, dataset, seed=seed, balance=drawn, **flags) for seed in (0, 1))
                print(f"{network:10} {task:20} {method:15} {mean:.1%}", flush=True)


if __name__ == "__main__":
    main()
