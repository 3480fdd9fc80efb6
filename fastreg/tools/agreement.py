"""Whether a step on fastreg gives the results of a step on stock torch."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module, Parameter

from fastreg.tools import foreign
from fastreg.tools.convert import convert, modules_of, revert
from fastreg.tools.explain import is_attention
from fastreg.tools.masks import BorrowedMasks
from fastreg.tools.sandbox import call_on_copies, sandbox
from fastreg.tools.watchers import in_torch, with_torchs_arithmetic
from fastreg.torch_internals import BatchNormBase, DropoutBase, InstanceNormBase, tree_leaves, tree_map_only

Forward = Callable[..., Any]  # the model, or its compiled form
Tensors = Sequence[Tensor]
Results = dict[str, Tensors]  # "outputs", "gradients" and "buffers"

_FLOAT64_MARGIN = 2  # fastreg may be this many times as far from float64 as stock is
_ROUNDING_MARGIN = 5  # or this many times as far from stock as a rounding of the weights moves stock


def _floats(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_floating_point()]


def _masked_norms(model: Module, args: tuple, kwargs: dict[str, Any]) -> list[Module]:
    """The BatchNorms that the model calls with a mask, which torch's classes do not take."""
    found: list[Module] = []

    def note(layer: Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if len(args) > 1 or "mask" in kwargs:
            found.append(layer)

    if norms := [layer for layer in modules_of(model) if isinstance(layer, BatchNormBase)]:
        with sandbox(model), in_torch():
            for layer in norms:
                layer.register_forward_pre_hook(note, with_kwargs=True)
            call_on_copies(convert(model), args, kwargs)
    return found


def _contiguous_gradient(_: Module, args: tuple, output: Tensor) -> Tensor:
    """A forward hook. Torch's InstanceNorm misreads a channels-last gradient of one sample; this makes it
    contiguous.
    """
    return output.flatten().view_as(output)


class Step:
    """Forward, then backward from fixed random gradients where there is something to differentiate."""

    def __init__(self, model: Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        self.leaves = self._leaves()
        self.incoming: list[Tensor] = []
        self.masked = _masked_norms(model, args, kwargs)

    def _leaves(self) -> list[Tensor]:
        return [t for t in _floats((self.args, self.kwargs, list(self.model.parameters()))) if t.requires_grad]

    def to_stock(self, model: Module) -> Module:
        revert(model)
        for layer in self.masked:
            convert(layer)
        return model

    def __call__(self, forward: Forward) -> tuple[Tensors, Sequence[Tensor | None]]:
        outputs = _floats(call_on_copies(forward, self.args, self.kwargs))
        tracked = [y for y in outputs if y.requires_grad]
        if not tracked:
            return outputs, []
        if [t.shape for t in self.incoming] != [y.shape for y in tracked]:
            self.incoming = [torch.randn_like(y) for y in tracked]
        # Given tensors, `grad` would itself go through BorrowedMasks, and so run with that mode off. Given edges, it
        # leaves the mode on, which checkpointed layers need when they are recomputed.
        ends, starts = ([get_gradient_edge(t) for t in tensors] for tensors in (tracked, self.leaves))
        return outputs, torch.autograd.grad(ends, starts, self.incoming, allow_unused=True)

    def _results(self, forward: Forward) -> Results:
        outputs, grads = self(forward)
        pairs = zip(self.leaves, grads, strict=False)  # a step that runs forward only has no gradients
        return {
            "outputs": [y.detach() for y in outputs],
            "gradients": [torch.zeros_like(leaf) if grad is None else grad.to_dense() for leaf, grad in pairs],
            "buffers": [buffer.detach().clone() for buffer in _floats(list(self.model.buffers()))],
        }

    def on_fastreg(self, forward: Forward) -> Results:
        with sandbox(self.model):
            convert(self.model)
            return self._results(forward)

    def on_torch(self, forward: Forward) -> Results:
        """Runs the step with stock torch's arithmetic, on the masks that `on_fastreg(forward)` draws."""
        masks = contextlib.nullcontext() if forward is self.model else BorrowedMasks()
        with sandbox(self.model), with_torchs_arithmetic(), masks:
            for layer in self.to_stock(self.model).modules():
                if isinstance(layer, DropoutBase) or is_attention(layer) or foreign.drops_paths(layer):
                    convert(layer)
                elif type(layer).__base__ is InstanceNormBase:
                    layer.register_forward_hook(_contiguous_gradient)
                elif type(layer) in (torch.nn.TransformerEncoderLayer, torch.nn.TransformerDecoderLayer):
                    for name in ("dropout1", "dropout2"):  # fastreg's layers draw in contiguous order
                        layer.get_submodule(name).register_forward_pre_hook(lambda _, args: args[0].contiguous())
            return self._results(self.model)

    @contextlib.contextmanager
    def in_float64(self) -> Iterator[None]:
        """Inside, the step runs in float64. The model gets new tensors for it, because changing a parameter's dtype
        would cut it off from DistributedDataParallel.
        """

        @functools.cache  # tied weights stay tied
        def widened(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            wide = tensor.detach().double()
            return (Parameter(wide) if isinstance(tensor, Parameter) else wide).requires_grad_(tensor.requires_grad)

        before = vars(self).copy()
        try:
            with sandbox(self.model):
                for layer in self.model.modules():
                    tables = (layer.named_parameters, layer.named_buffers)
                    named = [pair for table in tables for pair in table(recurse=False, remove_duplicate=False)]
                    for name, value in [*named, *vars(layer).items()]:
                        if isinstance(value, Tensor):
                            setattr(layer, name, widened(value))
                given = self.args, self.kwargs, self.incoming
                self.args, self.kwargs, self.incoming = tree_map_only(Tensor, widened, given)
                self.leaves = self._leaves()
                yield
        finally:
            vars(self).update(before)

    @contextlib.contextmanager
    def with_rounding_errors(self, eps: float, seed: int = 0) -> Iterator[None]:
        """Inside, each weight has a random relative error of up to 2 * eps."""
        generator = torch.Generator().manual_seed(seed)  # leaves torch's global generator to draw the same masks
        with sandbox(self.model), contextlib.ExitStack() as undo:
            undo.callback(torch.clear_autocast_cache)  # it holds copies of the weights
            torch.clear_autocast_cache()
            for weight in _floats(list(self.model.parameters())):
                error = torch.empty(weight.shape, device="cpu").uniform_(-2 * eps, 2 * eps, generator=generator)
                weight.data.addcmul_(weight.data, error.to(weight))
            yield


def _norm(tensors: Tensors) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(t.cpu().double())) for t in tensors))


def _distance(found: Tensors, expected: Tensors) -> float:
    if [t.shape for t in found] != [t.shape for t in expected]:
        return math.inf
    # Equal infinities, as in masked logits, count as no difference, and are left out of the norm.
    gaps = [torch.where(a == b, 0, a - b) for a, b in zip(found, expected, strict=True)]
    return _norm(gaps) / (_norm([t.nan_to_num(0, 0, 0) for t in expected]) or 1)


def distances(found: Results, expected: Results) -> dict[str, float]:
    """The relative error of each kind of result: |found - expected| / |expected|."""
    return {what: _distance(found[what], expected[what]) for what in expected if expected[what]}


def _beyond_rounding(distance: dict[str, float], dtype: torch.dtype) -> list[str]:
    """The kinds of result that agree in fewer than half the dtype's digits."""
    return [what for what, value in distance.items() if not value <= torch.finfo(dtype).eps ** 0.5]


def _coarsest_dtype(results: Results) -> torch.dtype:
    tensors = _floats(results)
    casts = [t.device.type for t in tensors if t.dtype != torch.float64 and torch.is_autocast_enabled(t.device.type)]
    dtypes = {t.dtype for t in tensors} | set(map(torch.get_autocast_dtype, set(casts)))
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


class Verdict(NamedTuple):
    agrees: bool | None  # None if the comparison cannot decide
    sentence: str


def _is_a_flip(step: Step, forward: Forward, ours: Results, exact: Results, eps: float) -> bool:
    """Whether fastreg's gradients differ only because rounding flipped a ReLU or a maximum.

    A flip changes some gradients completely. It is accepted if the error is small, or if it comes and goes when the
    weights' last digits change, and if fastreg in float64 does not have it.
    """

    def moved(seed: int) -> float:
        with step.with_rounding_errors(eps, seed):
            return distances(step.on_fastreg(forward), ours)["gradients"]

    error = distances(ours, exact)["gradients"]
    if not (error <= eps**0.25 or any(error <= _FLOAT64_MARGIN * moved(seed) for seed in range(6))):
        return False
    with step.in_float64():
        return not _beyond_rounding(distances(step.on_fastreg(forward), exact), torch.float64)


def _by_float64(step: Step, forward: Forward, ours: Results, stock: Results, differing: list[str]) -> Verdict | None:
    """Judges by each side's distance from float64. None if the model does not compute the same thing in float64."""
    dtype = _coarsest_dtype(stock)
    if dtype == torch.float64:
        return None
    try:
        with step.in_float64():
            exact = step.on_torch(forward)
    except (RuntimeError, TypeError):  # the model's code fixes a dtype, or its device has no float64
        return None
    our_error, stock_error = distances(ours, exact), distances(stock, exact)
    # If neither side is near, float64 may have drawn other numbers, as torch.rand does under the same seed.
    neither_is_near = all("outputs" in _beyond_rounding(error, dtype) for error in (our_error, stock_error))
    if neither_is_near or not all(map(math.isfinite, stock_error.values())):
        return None
    worse = [what for what in differing if not our_error[what] <= _FLOAT64_MARGIN * stock_error[what]]
    what = (worse or differing)[0]
    errors = f"fastreg's {what} are {our_error[what]:.1e} from float64, and torch's {stock_error[what]:.1e}."
    if not worse:
        return Verdict(True, f"The results agree as closely as this model allows: {errors}")
    if worse == ["gradients"] and _is_a_flip(step, forward, ours, exact, torch.finfo(dtype).eps):
        return Verdict(True, f"The results agree in float64, so rounding has flipped a ReLU or the like: {errors}")
    return Verdict(False, f"The {' and '.join(worse)} DISAGREE: {errors}")


def _by_sensitivity(step: Step, forward: Forward, ours: Results, stock: Results, differing: list[str]) -> Verdict:
    """Judges by whether a rounding error in the weights moves torch's own results about as far."""
    dtype, difference = _coarsest_dtype(stock), distances(ours, stock)
    with step.with_rounding_errors(torch.finfo(dtype).eps):
        moved = distances(step.on_torch(forward), stock)
    unexplained = [what for what in differing if not difference[what] <= _ROUNDING_MARGIN * moved[what]]
    what = (unexplained or differing)[0]
    effect = f"a {_name(dtype)} rounding error in the weights moves torch's own {what} by {moved[what]:.1e}."
    if not unexplained:
        return Verdict(True, f"The results agree as closely as this model allows: {effect}")
    return Verdict(False, f"The {' and '.join(unexplained)} DISAGREE: {effect}")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def judge(step: Step, forward: Forward, ours: Results, stock: Results) -> Verdict:
    if not any(stock.values()):
        return Verdict(None, "There is no verdict: the model gives no floating-point tensors.")
    dtype = _coarsest_dtype(stock)
    if not (differing := _beyond_rounding(distances(ours, stock), dtype)):
        return Verdict(True, f"The results agree, within the rounding of {_name(dtype)}.")
    if broken := [what for what, tensors in stock.items() if any(t.isnan().any() for t in tensors)]:
        return Verdict(None, f"There is no verdict: NaN is in torch's own {' and '.join(broken)}.")
    if unsteady := _beyond_rounding(distances(step.on_torch(forward), stock), dtype):
        return Verdict(None, f"There is no verdict: torch's own {' and '.join(unsteady)} change from run to run.")
    arguments = step, forward, ours, stock, differing
    return _by_float64(*arguments) or _by_sensitivity(*arguments)
