"""Trains a user's model on their data, under any choice of regularizers."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import cross_entropy

from fastreg.augment import ImageAugment, MixUp
from fastreg.nn.functional import gaussian_noise
from fastreg.tools.tuning.data import Data, Pair
from fastreg.tools.tuning.runner import Choice, Run, Watch, hedged_loss, random_label_losses
from fastreg.training import EarlyStopping, penalty, recalibrate, weight_noise, weights
from fastreg.training.rates import kinds_of_rate, set_rates
from fastreg.training.recalibration import tracks_statistics

Loss = Callable[[Any, Tensor], Tensor]

_JACKKNIFE_ROWS = 32


def patience(epochs: int) -> int:
    return max(3, epochs // 3)


def is_cross_entropy(loss: Loss) -> bool:
    return isinstance(loss, torch.nn.CrossEntropyLoss) or getattr(loss, "func", loss) is cross_entropy


def _smoothed(loss: Any, share: float) -> Loss:
    if not isinstance(loss, Module):
        return functools.partial(loss, label_smoothing=share)
    smoothed: Any = copy.copy(loss)
    smoothed.label_smoothing = share
    return smoothed


def _augmentation(strength: float) -> dict[str, Any]:
    shift = round(0.1 * strength, 4)
    turn = round(15 * strength, 4)
    return {"rotation_range": turn, "width_shift_range": shift, "height_shift_range": shift, "zoom_range": shift}


def _example_losses(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """Each example's contribution to the loss, by the jackknife. For a plain mean that is the example's own loss.
    Unlike calling the loss on one example, it respects class weights, and works for a loss such as Dice's.
    """
    whole, count = loss(outputs, targets).double(), len(targets)
    if count == 1:
        return whole[None]
    others = ~torch.eye(count, dtype=torch.bool, device=targets.device)
    without = torch.stack([loss(outputs[rows], targets[rows]) for rows in others]).double()
    return whole + (count - 1) * (whole - without).nan_to_num(0, 0, 0)  # NaN if all other targets are ignored


class Loop:
    """AdamW with a cosine schedule and early stopping. `lines` returns source code that does what `train` does."""

    def __init__(self, make_model: Callable[[], Module], data: Data, loss: Loss, epochs: int) -> None:
        self.make_model, self.data, self.loss, self.epochs = make_model, data, loss, epochs
        self.example = model = self._build()
        if not (trained := [parameter for parameter in model.parameters() if parameter.requires_grad]):
            raise ValueError("the model has no parameters to train")
        if not set(trained).isdisjoint(self._build().parameters()):
            raise ValueError("make_model has to build a new model at each call, but two calls share parameters")
        self.kinds = kinds_of_rate(model)
        self.recalibrates = any(tracks_statistics(layer) and layer.training for layer in model.train().modules())
        outputs, targets = next(self._predict(model))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")  # torch would compare every row with every other
            try:
                self.output_shape, first = outputs.shape[1:], loss(outputs, targets)
            except UserWarning as warning:
                raise ValueError(f"the targets do not have the shape of the model's output. {warning}") from None
        if not isinstance(first, Tensor) or first.dim():
            raise ValueError("loss has to return a tensor of one number, the mean over the batch")
        self.first_loss = float(first)

    def _build(self) -> Module:
        model = self.make_model()
        if not isinstance(model, Module):
            raise TypeError(f"make_model has to return a torch.nn.Module, but returned {type(model).__name__}")
        self.device = next(model.parameters(), torch.empty(0)).device
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            next(self._predict(model))
        return model

    def _forward(self, model: Module, inputs: Tensor) -> Tensor:
        outputs = model(inputs)
        outputs = getattr(outputs, "logits", outputs)  # Hugging Face's models wrap them
        if not isinstance(outputs, Tensor):
            raise TypeError(f"the model has to return a tensor, but returned {type(outputs).__name__}")
        return outputs

    @torch.no_grad()
    def _predict(self, model: Module) -> Iterator[Pair]:
        model.eval()
        for inputs, targets in self.data.validation:
            # A copy, since the model may change its input in place.
            yield self._forward(model, inputs.to(self.device, copy=True)), targets.to(self.device)

    def _assess(self, model: Module) -> tuple[float, float]:
        """The validation loss, and the score that runs are ranked by."""
        total, count, hedges = 0.0, 0, []
        for outputs, targets in self._predict(model):
            total, count = total + float(self.loss(outputs, targets)) * len(targets), count + len(targets)
            if is_cross_entropy(self.loss):
                hedges.append(random_label_losses(outputs))
        return total / count, hedged_loss(total / count, hedges) if hedges else total / count

    def _losses(self, model: Module) -> Tensor:
        losses = []
        for outputs, targets in self._predict(model):
            parts = zip(outputs.split(_JACKKNIFE_ROWS), targets.split(_JACKKNIFE_ROWS), strict=True)
            losses += [_example_losses(self.loss, *part) for part in parts]
        return torch.cat(losses).cpu()

    def _rates(self, choice: Choice) -> dict[str, float]:
        """The arguments for `set_rates`. A rate that the choice lacks becomes 0, whatever the model was built with."""
        return {kind: choice.get(kind.removeprefix("attention_"), 0.0) for kind in sorted(self.kinds)}

    def _batch_loss(self, model: Module, choice: Choice) -> Callable[[Tensor, Tensor], Tensor]:
        augment = choice.get("augment") and ImageAugment(**_augmentation(choice["augment"]))
        mixup = choice.get("mixup") and MixUp(self.output_shape[0], choice["mixup"])
        fit = _smoothed(self.loss, choice["label_smoothing"]) if choice.get("label_smoothing") else self.loss
        penalised = weights(model)

        def batch_loss(inputs: Tensor, targets: Tensor) -> Tensor:
            if augment:
                inputs = augment(inputs)
            if mixup:
                inputs, targets = mixup(inputs, targets)
            if choice.get("input_noise"):
                inputs = gaussian_noise(inputs, choice["input_noise"])
            loss = fit(self._forward(model, inputs), targets)
            return loss + penalty(penalised, l1=choice["l1"]) if choice.get("l1") else loss

        return batch_loss

    def train(self, choice: Choice, seed: int, watch: Watch = lambda score: None) -> Run:
        torch.manual_seed(seed)
        # The order has its own generator, so that runs with one seed get the same batches whatever their noise.
        order = torch.Generator().manual_seed(seed)
        model = weight_noise(set_rates(self._build(), **self._rates(choice)), choice.get("weight_noise", 0))
        if torch.initial_seed() != seed:  # make_model has reseeded torch, which would give every run the same noise
            torch.manual_seed(seed)
        batch_loss, decayed = self._batch_loss(model, choice), dict.fromkeys(weights(model))
        others = [parameter for parameter in model.parameters() if parameter not in decayed]
        groups: Any = [{"params": list(decayed), "weight_decay": choice.get("weight_decay", 0)}, {"params": others}]
        optimizer = torch.optim.AdamW(groups, choice["lr"], weight_decay=0, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.epochs)
        stopper = EarlyStopping(patience(self.epochs))
        for _ in range(self.epochs):
            model.train()
            total: Any = 0
            for inputs, targets in self.data.batches(order):
                loss = batch_loss(inputs.to(self.device), targets.to(self.device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total = total + loss.detach().float()
            schedule.step()
            if not all(tensor.isfinite().all() for tensor in (total, *model.parameters())):
                return Run()
            if self.recalibrates:
                try:
                    recalibrate(model, self.data.batches(order))
                except ValueError:  # the statistics overflowed
                    return Run()
            validation_loss, score = self._assess(model)
            if not math.isfinite(score):
                return Run()
            watch(score)
            if stopper.step(validation_loss, model):
                break
        stopper.restore(model)
        model.zero_grad()
        return Run(*self._assess(model), self._losses(model), weight_noise(model, 0))

    def lines(self, choice: Choice) -> str:
        def when(name: str, line: str) -> list[str]:
            return [line.format(choice[name])] if choice.get(name) else []

        def listed(options: dict[str, float]) -> str:
            return ", ".join(f"{name}={value:g}" for name, value in options.items())

        fit = "loss_fn(model(x), y)"
        if share := choice.get("label_smoothing"):
            fit += f"  # give loss_fn label_smoothing={share:g}"
        if self.loss is cross_entropy:
            fit = f"torch.nn.functional.cross_entropy(model(x), y{f', label_smoothing={share:g}' if share else ''})"
        moves = listed(_augmentation(choice.get("augment", 0)))
        lines = [
            "model = make_model()",
            *[f"fastreg.set_rates(model, {listed(self._rates(choice))})"] * bool(self.kinds),
            *when("weight_noise", "fastreg.weight_noise(model, {:g})"),
            *when("augment", f"augment = fastreg.augment.ImageAugment({moves})"),
            *when("mixup", f"mixup = fastreg.augment.MixUp({math.prod(self.output_shape)}, alpha={{:g}})"),
            "weights = fastreg.weights(model)",
            "others = [p for p in model.parameters() if p not in set(weights)]",
            f"groups = [dict(params=weights, weight_decay={choice.get('weight_decay', 0):g}), dict(params=others)]",
            f"optimizer = torch.optim.AdamW(groups, lr={choice['lr']:g}, weight_decay=0)",
            f"schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {self.epochs})",
            f"stopper = fastreg.EarlyStopping(patience={patience(self.epochs)})",
            f"for epoch in range({self.epochs}):",
            "    model.train()",
            f"    for x, y in loader:  # batches of {self.data.batch_size}",
            *when("augment", "        x = augment(x)"),
            *when("mixup", "        x, y = mixup(x, y)"),
            *when("input_noise", "        x = fastreg.nn.functional.gaussian_noise(x, {:g})"),
            f"        loss = {fit}",
            *when("l1", "        loss = loss + fastreg.penalty(weights, l1={:g})"),
            "        optimizer.zero_grad(); loss.backward(); optimizer.step()",
            "    schedule.step()",
            *["    fastreg.recalibrate(model, loader)"] * self.recalibrates,
            "    if stopper.step(validation_loss(model.eval()), model):",
            "        break",
            "stopper.restore(model)",
        ]
        return "\n".join(lines)
