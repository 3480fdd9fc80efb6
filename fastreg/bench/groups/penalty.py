"""L1 + L2 and its gradient, over all of a model's parameters."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import fastreg
from fastreg.bench.case import OURS, Benchmark, Group, Settings, Target, Work, compiled, require_close
from fastreg.tools.libraries import STOCK
from fastreg.torch_internals import FOREACH

_L1, _L2 = 1e-3, 1e-2
Result = tuple[Tensor, Sequence[Tensor]]


python_sum = partial(STOCK.penalty, l1=_L1, l2=_L2)


def foreach(params: Sequence[Tensor]) -> Tensor:
    absolute, euclidean = (torch.stack(FOREACH["norm"](params, order)) for order in (1, 2))
    return _L1 * absolute.sum() + _L2 * euclidean.square().sum()


@torch.no_grad()
def foreach_by_hand(params: list[Tensor]) -> Result:
    """Without autograd, which is as fast as the foreach ops go."""
    grads = FOREACH["sign"](params)
    FOREACH["mul_"](grads, _L1)
    FOREACH["add_"](grads, params, alpha=2 * _L2)
    return foreach(params), grads


def with_gradient(penalty: Callable[[Sequence[Tensor]], Tensor], params: Sequence[Tensor]) -> Result:
    loss = penalty(params)
    return loss, torch.autograd.grad(loss, params)


def work(model_name: str, settings: Settings) -> Work:
    import torchvision

    params: list[Tensor] = [*torchvision.models.get_model(model_name).to(settings.device, settings.dtype).parameters()]
    runs = {
        OURS: partial(with_gradient, partial(fastreg.penalty, l1=_L1, l2=_L2), params),
        "Python sum": partial(with_gradient, python_sum, params),
        "foreach": partial(with_gradient, foreach, params),
        "foreach by hand": partial(foreach_by_hand, params),
    }
    if settings.compile:
        runs["compile"] = partial(with_gradient, compiled(python_sum), params)

    def check() -> None:
        loss, grads = runs[OURS]()
        expected_loss, expected_grads = with_gradient(python_sum, [w.double() for w in params])
        require_close("the penalty", loss, expected_loss)
        for grad, expected in zip(grads, expected_grads, strict=True):
            require_close("a gradient", grad, expected)

    return Work(runs, check, 3 * sum(w.nbytes for w in params))


GROUPS = [
    Group(
        "penalty",
        "L1 + L2 penalty with its gradient",
        [Benchmark("ResNet-50", partial(work, "resnet50"))],
        [
            Target(4, peers=("Python sum",)),
            Target(2, peers=("foreach", "foreach by hand")),
            Target(peers=("compile",)),
        ],
        ["torchvision"],
    )
]
