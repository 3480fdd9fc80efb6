"""Fast, fused regularization for PyTorch."""

from fastreg import augment, nn
from fastreg.nn.activity import activity_loss
from fastreg.ops.route import BackendError, backend
from fastreg.tools.compare import compare
from fastreg.tools.convert import convert, revert
from fastreg.tools.explain import explain
from fastreg.tools.tuning import tune
from fastreg.training import EarlyStopping, mc_dropout, penalty, proximal_l1, recalibrate, weight_noise, weights
from fastreg.training.rates import set_rates

__version__ = "0.3.0"
__all__ = [
    "BackendError",
    "EarlyStopping",
    "activity_loss",
    "mc_dropout",
    "penalty",
    "proximal_l1",
    "recalibrate",
    "set_rates",
    "weight_noise",
    "weights",
    "augment",
    "backend",
    "nn",
    "convert",
    "revert",
    "compare",
    "explain",
    "tune",
]
