"""Callbacks for Lightning's Trainer. Nothing else in fastreg imports this module, or Lightning."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.utilities.model_helpers import is_overridden

from fastreg.training import early_stopping
from fastreg.training.recalibration import BatchCall, check_arguments, recalibrate

__all__ = ["EarlyStopping", "Recalibrate"]


def _is_fitting(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _validates(trainer: Trainer) -> bool:
    """Whether the run validates. Lightning counts no validation batches until it has loaded them, which it does
    late.
    """
    return trainer.enable_validation and (trainer.val_dataloaders is None or sum(trainer.num_val_batches) > 0)


def _order_callbacks(trainer: Trainer) -> None:
    """Moves Recalibrate and then EarlyStopping behind the other callbacks, which may swap the weights. Checkpoints stay
    last, where Lightning puts them.
    """
    last = (Recalibrate, EarlyStopping, callbacks.Checkpoint)
    trainer.callbacks = sorted(trainer.callbacks, key=lambda each: [isinstance(each, kind) for kind in reversed(last)])


def _averagers(trainer: Trainer) -> list[callbacks.WeightAveraging]:
    return [each for each in trainer.callbacks if isinstance(each, callbacks.WeightAveraging)]


@contextmanager
def _averaged(trainer: Trainer, pl_module: LightningModule) -> Iterator[None]:
    """Inside, the module holds the weights of `WeightAveraging`, if there is one. Changes go into that average."""
    with ExitStack() as undo:
        for averager in _averagers(trainer):
            averager.on_validation_epoch_start(trainer, pl_module)
            undo.callback(averager.on_validation_epoch_end, trainer, pl_module)
        yield


def _with_training_metrics(trainer: Trainer) -> dict[str, Any]:
    """The logged metrics after an epoch's last validation, including those of training. Lightning computes only the
    current stage's metrics, so the stage is switched for a moment.
    """
    trainer.training = True
    try:
        return trainer.callback_metrics
    finally:
        trainer.validating = True


class EarlyStopping(callbacks.EarlyStopping):
    """Lightning's callback with the rules of `fastreg.EarlyStopping(**options)`, whose state checkpoints keep.

    Training ends with the best weights in the module, unless `restore_best` is off. PQ needs a logged `train_loss`.
    """

    def __init__(
        self, monitor: str, *, train_loss: str | None = None, restore_best: bool = True, **options: Any
    ) -> None:
        self.stopper = stopper = early_stopping.EarlyStopping(**options)
        if isinstance(stopper.criterion, early_stopping.PQ) and train_loss is None:
            raise ValueError("the PQ criterion needs train_loss: the name under which the training loss is logged")
        super().__init__(monitor, stopper.min_delta, stopper.patience, mode=stopper.mode, check_finite=False)
        self.train_loss, self.restore_best = train_loss, restore_best
        # Whether a batch was trained since the last report. A resumed run may validate the same weights again.
        self._trained = False
        self._scored: dict[str, Any] | None = None  # the weights that validation ran on, until they are reported
        self._waiting: dict[str, float] | None = None  # the metrics of a report that waits for the epoch's end
        self._restored = False
        self._module_id: int | None = None
        # Lightning keeps a metric's tensor until it is logged again, so its identity tells whether it is new.
        self._before_validation = self._before_epoch = None
        self._unused_state = self.state_dict()

    @property
    def patience(self) -> int:
        return self.stopper.patience

    @patience.setter
    def patience(self, patience: int) -> None:
        self.stopper.patience = patience

    @property
    def state_key(self) -> str:
        return f"fastreg.{self._generate_state_key(monitor=self.monitor)}"

    def state_dict(self) -> dict[str, Any]:
        return {
            "stopper": self.stopper.state_dict(),
            "stopped_by": self._rule() if self._has_stopped() else None,
            "stopped_epoch": self.stopped_epoch,
            "trained": self._trained,
            "scored": self._scored,
            "waiting": self._waiting,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also accepts checkpoints of fastreg 0.2, which hold only the stopper's state."""
        self.stopper.load_state_dict(state_dict["stopper"])
        self._trained = state_dict.get("trained", False)
        self._scored, self._waiting = state_dict.get("scored"), state_dict.get("waiting")
        # A saved request to stop still holds if the metric recovered before `min_epochs`, as in an uninterrupted run.
        # It is dropped if the stopping rule has changed.
        stopped = self.stopper.should_stop or state_dict.get("stopped_by") == self._rule()
        self._set_stopped(state_dict.get("stopped_epoch", 0) if stopped else None)
        self._show_progress()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        _order_callbacks(trainer)
        continues = self._module_id == id(pl_module) and trainer.current_epoch > 0
        if self._module_id is not None and not continues:  # a new fit, such as another fold. Any checkpoint loads later
            self.load_state_dict(self._unused_state)
        self._module_id, self._restored = id(pl_module), False
        self._set_stopped(None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self._has_stopped()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_epoch = trainer.callback_metrics.get(self.monitor)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._trained, self._scored = True, None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_validation = trainer.callback_metrics.get(self.monitor)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # Copy the weights now: by the time that the metric is known, WeightAveraging has swapped its average out.
        if _is_fitting(trainer) and self.restore_best and self._trained and self._scored is None:
            self._scored = early_stopping.snapshot(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (_is_fitting(trainer) and self._trained):
            return
        metric = trainer.callback_metrics.get(self.monitor)
        from_training = metric is self._before_validation
        if from_training:
            self._scored = None
        if trainer.is_last_batch and (from_training or self.train_loss):
            # Report at the epoch's end, as the module may log more there. The values so far are saved, because a run
            # that resumes from here would not have them.
            logged = _with_training_metrics(trainer)
            self._waiting = {name: float(logged[name]) for name in (self.monitor, self.train_loss) if name in logged}
        elif metric is not None and metric is self._before_epoch:
            self._waiting = {}
        else:
            self._report(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._waiting is not None or (self._trained and not _validates(trainer)):
            self._report(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restored = True
        if self.restore_best and self.stopper.best_epoch is not None:
            self.stopper.restore(pl_module)
            if _averagers(trainer):  # the Trainer goes on using the average, to validate and to save
                with _averaged(trainer, pl_module):
                    self.stopper.restore(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._restored:  # a run that resumes after its last epoch never starts or ends training
            self.on_train_end(trainer, pl_module)

    def _report(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = (self._waiting or {}) | trainer.callback_metrics
        names = [name for name in (self.monitor, self.train_loss) if name]
        if missing := [name for name in names if name not in logged]:
            found = ", ".join(logged) or "nothing"
            raise RuntimeError(f"early stopping needs the metric {missing[0]!r}, but the module has logged {found}")
        # The first process's values decide, so that all keep the same epoch and stop together.
        values = trainer.strategy.broadcast({name: float(logged[name]) for name in names})
        if self.stopper.step(values[self.monitor], train_loss=values.get(self.train_loss)):
            trainer.should_stop = True
            self._set_stopped(trainer.current_epoch)
        if self.restore_best and self.stopper.best_epoch == self.stopper.epoch - 1:
            if self._scored is None:  # a training metric: keep the weights that a checkpoint would
                with _averaged(trainer, pl_module):
                    self._scored = early_stopping.snapshot(pl_module)
            self.stopper.keep(self._scored)
        self._trained, self._scored, self._waiting = False, None, None
        self._show_progress()

    def _rule(self) -> str:
        stopper = self.stopper
        return repr((stopper.patience, stopper.min_delta, stopper.baseline, stopper.criterion))

    def _has_stopped(self) -> bool:
        return self.stopping_reason is not EarlyStoppingReason.NOT_STOPPED

    def _set_stopped(self, epoch: int | None) -> None:
        stopped = epoch is not None
        self.stopped_epoch = epoch or 0
        self.stopping_reason = EarlyStoppingReason.PATIENCE_EXHAUSTED if stopped else EarlyStoppingReason.NOT_STOPPED
        self.stopping_reason_message = f"Monitored metric {self.monitor} has stopped improving." if stopped else None

    def _show_progress(self) -> None:
        """Updates `best_score` and `wait_count`, the attributes of Lightning's callback that loggers read."""
        worst = torch.inf if self.mode == "min" else -torch.inf
        self.best_score = torch.tensor(worst if self.stopper.best is None else self.stopper.best, dtype=torch.float64)
        self.wait_count = self.stopper.wait


class Recalibrate(callbacks.Callback):
    """Runs `fastreg.recalibrate(module, batches, call)` before each validation in `fit`, or each epoch if there is
    none, and when training ends. Batches go through the module's transfer hooks, and run in the Trainer's precision."""

    def __init__(self, batches: Iterable[Any], call: BatchCall | None = None) -> None:
        check_arguments(batches, call)
        if isinstance(batches, Iterator):
            raise TypeError("batches is read many times, so it cannot be an iterator: pass a list or a DataLoader")
        self.batches, self.call = batches, call
        self._modes: dict[str, bool] = {}  # each layer's `training` flag during the last training batch

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _order_callbacks(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._modes = {name: layer.training for name, layer in pl_module.named_modules()}

    on_train_batch_end = on_train_start

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _is_fitting(trainer):  # any weight average is in the module by now
            self._recalibrate(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        average_moved = any(each.should_update(epoch_idx=trainer.current_epoch) for each in _averagers(trainer))
        if average_moved or not _validates(trainer):
            with _averaged(trainer, pl_module):
                self._recalibrate(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with _averaged(trainer, pl_module):
            self._recalibrate(trainer, pl_module)
        for averager in _averagers(trainer):
            averager.on_train_end(trainer, pl_module)  # copies the average into the module once more

    def _recalibrate(self, trainer: Trainer, pl_module: LightningModule) -> None:
        datamodule = getattr(trainer, "datamodule", None)
        hooks: Any = datamodule if is_overridden("on_before_batch_transfer", datamodule) else pl_module
        batches = (hooks.on_before_batch_transfer(trainer.precision_plugin.convert_input(b), 0) for b in self.batches)
        with ExitStack() as undo, trainer.precision_plugin.forward_context():
            for name, layer in pl_module.named_modules():  # validation's eval() hides which layers are frozen
                undo.callback(setattr, layer, "training", layer.training)
                layer.training = self._modes.get(name, layer.training)
            recalibrate(pl_module, map(trainer.strategy.batch_to_device, batches), self.call)
