"""One model's training: its steps, epochs and state."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import fastreg
from fastreg.augment import ImageAugment
from fastreg.pipeline import balance, pretrained, scoring
from fastreg.pipeline.classifier import Classifier, Inputs
from fastreg.pipeline.data import Dataset, Split, hold_out
from fastreg.pipeline.data.photos import Photos
from fastreg.pipeline.errors import PipelineError, first_line
from fastreg.pipeline.models import build_model, fit_whitening
from fastreg.pipeline.optimizers import build_optimizers, learning_rate
from fastreg.pipeline.processes import Group
from fastreg.pipeline.settings import Settings

Record = dict[str, Any]

AUGMENTATIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "affine": {"rotation_range": 40, "width_shift_range": 0.1, "height_shift_range": 0.1, "zoom_range": 0.2},
    "crop": {"crop_padding": 2, "fill_mode": "constant", "erase_p": 0.25},
    "shift": {"crop_padding": 1, "fill_mode": "constant"},
    "photo": {"resized_crop_scale": (0.5, 1.0)},
}

_STEPS_PER_CHECK = 32  # reading the loss waits for the device, and for the other processes
_WHITENING_IMAGES, _WHITENING_VALUES = 256, 2**22  # at most
_COMPILE_PIXELS = 4 * 10**7  # 25 steps of 32 images at 224x224: about where compiling a mobile network pays off
_WEIGHTS, _ORDER, _NOISE = range(3)


class Diverged(PipelineError):
    """Training has produced a NaN or an infinity."""


def _inputs(settings: Settings, dataset: Dataset) -> Inputs:
    """The network's Inputs. Arrays were scaled when they were read, so only files need their levels here."""
    _, channels, height, width = dataset.train.images.shape
    deep = dataset.levels[0] if dataset.deep_files and isinstance(dataset.train.images, Photos) else None
    mean, std = pretrained.normalisation(settings.model, channels) if settings.pretrained else (None, None)
    return Inputs(
        (channels, settings.image_size or height, settings.image_size or width), deep=deep, mean=mean, std=std
    )


def _augmentation(settings: Settings, inputs: Inputs, train: Split) -> ImageAugment:
    return ImageAugment(
        **AUGMENTATIONS[settings.augment],
        output_size=inputs.shape[1:] if settings.augment == "photo" else None,
        horizontal_flip=settings.flip and settings.augment != "none",
        rescale=inputs.uint8_scale if train.images.dtype == torch.uint8 and not inputs.deep else 1.0,
        mean=inputs.mean,
        std=inputs.std,
        noise_std=settings.input_noise if settings.pretrained else 0,  # the other networks have a layer for it
    )


def _compiles(settings: Settings, inputs: Inputs, images_in_epoch: int, device: torch.device) -> bool:
    """Whether to compile. fastreg's own networks fuse without it. timm's need it, but a short run does not repay it."""
    if settings.compile != "auto":
        return settings.compile == "on"
    pixels = settings.epochs * images_in_epoch * math.prod(inputs.shape[1:])
    return settings.pretrained and settings.impl == "fastreg" and device.type == "cpu" and pixels >= _COMPILE_PIXELS


class Trainer:
    """Trains one model. Every epoch is seeded from (seed, epoch, rank), so a checkpoint needs no generator state."""

    def __init__(self, settings: Settings, dataset: Dataset, group: Group, resuming: bool = False) -> None:
        self.settings, self.group = settings, group
        self.train, self.validation = dataset.train.to(group.device), None
        if dataset.validation:
            self.validation = dataset.validation.to(group.device)
        else:
            self.train, self.validation = hold_out(self.train, settings.validation, settings.stratify)
        if settings.early_stopping and not self.validation:
            raise PipelineError("--early-stopping needs validation images, and no class has one to spare")
        self.test = dataset.test.to(group.device)
        self.watched = {"validation": self.validation} if self.validation else {}  # scored after each epoch
        if settings.track_test:
            self.watched["test"] = self.test
        self.share = min(settings.batch_size, len(self.train.labels)) // group.size
        if self.share < 2:
            raise PipelineError(
                f"each process needs two images a step, but {group.size} share {len(self.train.labels)} training "
                f"images in batches of {settings.batch_size}"
            )
        self.balanced = settings.balance and balance.is_needed(self.train.labels)
        self.steps = len(self.train.labels) // (self.share * group.size)

        torch.manual_seed(self._seed(_WEIGHTS))
        nn = fastreg.nn if settings.impl == "fastreg" else torch.nn
        inputs = _inputs(settings, dataset)
        self.model = build_model(nn, settings, inputs.shape, dataset.classes, download=not resuming).to(group.device)
        self.classifier = Classifier(self.model, inputs, dataset.names, settings)
        if settings.model == "whitened":
            count = min(_WHITENING_IMAGES, math.ceil(_WHITENING_VALUES / math.prod(inputs.shape)))
            with self.backend():
                images = self.classifier.preprocess(scoring.sample(self.train, count).pixels())
            fit_whitening(self.model, images)
        fastreg.weight_noise(self.model, settings.weight_noise)
        self.weights = fastreg.weights(self.model)
        # Only training is compiled. Its batches all have one size, and scoring calls the plain model.
        self.compiled = _compiles(settings, inputs, self.steps * self.share, group.device)
        network: Any = torch.compile(self.model, backend="fastreg", dynamic=False) if self.compiled else self.model
        self.network: torch.nn.Module = network if group.size == 1 else DistributedDataParallel(network)
        self.optimizers = build_optimizers(self.model, settings)
        self.augment = _augmentation(settings, inputs, self.train)
        self.stopper = fastreg.EarlyStopping(settings.early_stopping)
        self.stopped = False
        self.history: list[Record] = []
        self._warm_up()

    def _seed(self, *purpose: int) -> int:
        return int(np.random.SeedSequence(self.settings.seed, spawn_key=purpose).generate_state(1, np.uint64)[0])

    def backend(self) -> contextlib.AbstractContextManager:
        return fastreg.backend("torch") if self.settings.impl == "torch" else contextlib.nullcontext()

    def _train_mode(self) -> None:
        self.network.train()
        if self.settings.pretrained and not self.settings.norm_momentum:
            for layer in pretrained.batch_norms(self.model):
                layer.eval()

    def _warm_up(self) -> None:
        """Run one batch forward and backward without changing the model, so that everything compiles now.

        DistributedDataParallel sums gradients in another order after its first pass. Without this, the first step
        after a resume would round differently from an unbroken run's.
        """
        self._train_mode()
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        try:
            with self.backend():
                self._backward(torch.arange(self.share, device=self.group.device))
        except (RuntimeError, AssertionError) as error:
            model, shape = self.settings.model, self.classifier.preprocess.inputs.shape
            if not self.settings.pretrained or shape[1:] == (size := pretrained.image_size(model),) * 2:
                raise
            raise PipelineError(  # many of timm's networks take only some sizes
                f"{model} fails on images of shape {shape} ({first_line(error)}): it was made for --image-size {size}"
            ) from error
        for buffer, saved in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(saved)

    def _augmented(self, indices: Tensor) -> Tensor:
        images, preprocess = self.train.images, self.classifier.preprocess
        if isinstance(images, Tensor) and images.shape[2:] == preprocess.size:
            return self.augment(images, indices)
        images = preprocess.tensors(self.train.take(indices).pixels())
        return self.augment(images if self.settings.augment == "photo" else preprocess.frame(images))

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=self.settings.label_smoothing)

    def _backward(self, indices: Tensor) -> Tensor:
        """Take one batch's gradients. Returns its cross-entropy, accuracy, and loss with penalties."""
        settings = self.settings
        images, labels = self._augmented(indices), self.train.labels[indices]
        with torch.autocast(images.device.type, torch.bfloat16, enabled=settings.precision == "bfloat16"):
            logits = self.network(images)
        loss = fit = self.cross_entropy(logits.float(), labels)
        if settings.l1 or settings.l2:
            loss = loss + fastreg.penalty(self.weights, settings.l1, settings.l2)
        if settings.activity:
            loss = loss + fastreg.activity_loss(self.model)
        self.model.zero_grad()
        loss.backward()
        return torch.stack([fit, (logits.argmax(1) == labels).float().mean(), loss]).detach()

    def _check_finite(self, what: str, values: Iterable[float]) -> None:
        if not all(map(math.isfinite, values)):
            raise Diverged(f"{what} became NaN or infinite")

    def run_steps(self, steps: int, advance: Callable[[], None] = lambda: None) -> Record:
        """The first `steps` steps of the next epoch."""
        epoch, group = len(self.history), self.group
        generator = torch.Generator().manual_seed(self._seed(_ORDER, epoch))
        order = balance.order(self.train.labels, generator, self.balanced)[: steps * group.size * self.share]
        torch.manual_seed(self._seed(_NOISE, epoch, group.rank))
        self._train_mode()
        totals = torch.zeros(3, device=group.device)
        with self.backend():
            for step, indices in enumerate(order.view(steps, group.size, -1)[:, group.rank].to(group.device)):
                totals += self._backward(indices)
                rate = learning_rate(self.settings, epoch * self.steps + step, self.settings.epochs * self.steps)
                for optimizer in self.optimizers:
                    for parameters in optimizer.param_groups:
                        parameters["lr"] = rate * parameters.get("gain", 1)
                    optimizer.step()
                if (steps - 1 - step) % _STEPS_PER_CHECK == 0:
                    means = (group.mean(totals) / (step + 1)).tolist()
                    self._check_finite("the loss", means)
                advance()
        return {"lr": rate, "train_loss": means[0], "train_accuracy": means[1]}

    def run_epoch(self, advance: Callable[[], None] = lambda: None) -> Record:
        start = time.perf_counter()
        record = {"epoch": len(self.history) + 1, **self.run_steps(self.steps, advance)}
        record["seconds"] = time.perf_counter() - start
        record |= self.group.on_first(self._assess)
        if self.settings.early_stopping:
            self.stopped = self.stopper.step(record["validation_loss"], self.model)
        self.history.append(record)
        return record

    def _assess(self) -> Record:
        self._check_finite("the weights", (float(tensor.abs().max()) for tensor in self.model.state_dict().values()))
        return self.scores(self.watched)[1] if self.watched else {}

    def scores(self, splits: dict[str, Split]) -> tuple[Classifier, Record]:
        """The model as it would be saved now, and its scores on each split."""
        model = self.classifier
        record: Record = {}
        with self.backend():
            if self.settings.recalibrate and self.settings.batch_norm:
                if "test" in splits:
                    as_trained = scoring.score(model, self.test, "test", self.share)
                    record = {f"{key}_as_trained": value for key, value in as_trained.items()}
                try:
                    model = scoring.recalibrated(model, self.train, self.share, self.balanced)
                except ValueError as error:
                    raise Diverged(str(error)) from error
            for name, split in splits.items():
                # Early stopping must not prefer the epoch that ignores the rare classes.
                record = scoring.score(model, split, name, self.share, self.balanced and name == "validation") | record
        self._check_finite("the loss on clean images", record.values())
        return model, record

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.history) == self.settings.epochs

    def keep_best(self) -> int:
        """With early stopping, go back to the best epoch's weights. Returns the epoch that the model is now from."""
        if self.stopper.best_epoch is None:
            return len(self.history)
        self.stopper.restore(self.model)
        return self.stopper.best_epoch + 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "stopper": self.stopper.state_dict(),
            "stopped": self.stopped,
            "history": self.history,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.stopper.load_state_dict(state["stopper"])
        self.stopped, self.history = state["stopped"], state["history"]
