"""Launchers of the fused chain. `fastreg_kernels.chain` describes their arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg_kernels.chain import Backward, Chain, Exchange, Forward, Launch
from fastreg_kernels.cpu import runtime
from fastreg_kernels.cpu.chain.backward_kernel import backward_kernel
from fastreg_kernels.cpu.chain.forward_kernel import forward_kernel
from fastreg_kernels.cpu.chain.mask import Kept, all_kept, prepare_mask
from fastreg_kernels.cpu.chain.plan import PLANES, Plan, choose_walk, make_plan
from fastreg_kernels.cpu.chain.pooling import is_narrow
from fastreg_kernels.cpu.chain.samples import add_shares
from fastreg_kernels.cpu.chain.stages import APPLY, FINISH, MERGE, REDUCE, schedule
from fastreg_kernels.cpu.dropout import prepare_bitmap
from fastreg_kernels.cpu.memory import allocator, placeholder
from fastreg_kernels.cpu.simd import LANES
from fastreg_kernels.noise import MASKED, terms
from fastreg_kernels.steps.activations import activation

_STRUCTURE = Chain._fields.index("ceil_mode")  # the fields before it are compiled in
_RENAMED = {"y": "out", "grad_x": "out", "seed": "random"}  # as the kernels of both directions know them
_SHARES_GRAIN = 4096  # vectors per thread


class Numbers(NamedTuple):
    pre_slope: float
    post_slope: float
    eps: float
    momentum: float
    population: float  # what the sums are divided by
    first_pivot: int = 0  # see `Kept`
    middle_pivot: int = 0
    last_pivot: int = 0


def numbers_of(chain: Chain, values: int, pivots: tuple[int, ...] = ()) -> Numbers:
    population = float(max(values, 1))
    return Numbers(chain.pre_slope, chain.post_slope, chain.eps, chain.momentum or 0.0, population, *pivots)


def _plan(chain: Chain, x: Tensor, y: Tensor) -> tuple[Plan, tuple]:
    """The plan, and the kernels' compile-time choices."""
    shared = chain.group_width(x.shape[1]) if chain.norm == "group" else 0
    if chain.norm or chain.window:
        shape, walk = x.shape, choose_walk(x.shape, x.is_contiguous(), not (chain.window or shared))
    else:  # channels do not matter
        shape, walk = torch.Size((1, 1, x.numel())), PLANES
    plan = make_plan(shape, walk, y.shape if chain.window else None, x.itemsize, 1 + chain.measures(), shared)
    return plan, (chain[:_STRUCTURE], walk, walk == PLANES and chain.window > 0 and is_narrow(chain, shape[3]))


def _sums(chain: Chain, like: Forward | Backward) -> bool:
    if isinstance(like, Forward):
        return chain.measures()
    return chain.measures() or any(grad is not None for grad in (like.grad_slopes, like.grad_weight, like.grad_bias))


def _resumes(chain: Chain, like: Backward) -> str:
    """See `backward_kernel`. A group stays in cache between the sweeps, so a store costs less than an exponential."""
    if chain.measures() and like.grad_residual is not None:
        return "grad_residual"
    parks = chain.norm == "group" and activation(chain.post).heavy and like.grad_x.itemsize >= 4  # halves would round
    return "out" if parks else ""


class Pass:
    """The kernel of one direction, bound to a chain and to tensors like these."""

    def __init__(self, chain: Chain, like: Forward | Backward) -> None:
        self.sums, self.has_shares = _sums(chain, like), False
        if isinstance(like, Forward):
            plan, choices = _plan(chain, like.x, like.y)
            kernel = forward_kernel(*choices)
        else:
            plan, choices = _plan(chain, like.grad_x, like.grad_y)
            kernel = backward_kernel(*choices, self.sums, like.grad_slopes is not None, _resumes(chain, like))
            if like.grad_slopes is not None:  # the kernel writes each split's sums there: see `prepare_backward`
                like = like._replace(grad_slopes=placeholder(torch.float64, plan.splits, plan.channels))
            self.has_shares = chain.norm == "group" and (like.grad_weight is not None or like.grad_bias is not None)
        self.plan, self.kept = plan, all_kept(plan.size // plan.channels // plan.samples, plan.channels, plan.inner)
        partials = placeholder(torch.float64, 2 * plan.splits, plan.channels)
        self.new_partials = allocator(partials) if self.sums else type(None)
        self.shares = placeholder(torch.float64, 2 * plan.samples, plan.channels) if self.has_shares else None
        self._bound = kernel.bind(
            **{_RENAMED.get(name, name): tensor for name, tensor in like._asdict().items()},
            partials=partials if self.sums else None,
            shares=self.shares,
            plan=plan,
            numbers=numbers_of(chain, *self.kept),
            terms=terms(chain.noise, chain.amount),
        )
        self._seed, self._mask = like._fields.index("seed"), like._fields.index("mask")
        draws = like.seed is not None and chain.noise in MASKED
        self._draw = prepare_bitmap(plan.size, terms(chain.noise, chain.amount).threshold) if draws else None
        self._read_mask = None if like.mask is None else prepare_mask(like.mask, plan.channels, plan.inner)
        self.has_bitmaps = draws or like.mask is not None

    def with_bitmaps(self, tensors: Any) -> tuple[Any, Kept]:
        """The tensors, with bitmaps for the seed of a dropout mask and for a norm's mask, and what the latter keeps."""
        tensors, kept = list(tensors), self.kept
        if self._draw:
            tensors[self._seed] = self._draw(tensors[self._seed])
        if self._read_mask:
            tensors[self._mask], kept = self._read_mask(tensors[self._mask])
        return tensors, kept

    def staged(self, stages: int, numbers: Numbers | None = None) -> Callable[..., None]:
        """A function that takes such tensors, the partial sums and any shares through these stages."""
        plan, bound = self.plan, self._bound
        if numbers:
            bound = bound._replace(numbers=bound.numbers | {"numbers": numbers})
        if plan.splits == plan.samples or not stages & FINISH:  # the threads have no say in the schedule
            return bound.reusable(*schedule(plan, stages, 1))
        launches: dict[int, Callable[..., None]] = {}

        def launch(*tensors: Tensor | None) -> None:
            if (threads := torch.get_num_threads()) not in launches:
                launches[threads] = bound.reusable(*schedule(plan, stages, threads))
            launches[threads](*tensors)

        return launch


def prepare_forward(chain: Chain, like: Forward) -> Launch:
    forward, stages = Pass(chain, like), REDUCE | FINISH | MERGE | APPLY if chain.measures() else APPLY
    whole, averages = forward.staged(stages), chain.momentum is None and like.batches is not None
    settled = chain.norm != "batch" or not (averages or chain.masked)

    def launch(tensors: tuple, exchange: Exchange | None) -> None:
        tensors, kept = forward.with_bitmaps(tensors) if forward.has_bitmaps else (tensors, forward.kept)
        partials = forward.new_partials()
        if settled and (exchange is None or partials is None):
            return whole(*tensors, partials)
        t, numbers, count = Forward(*tensors), numbers_of(chain, *kept), kept.values
        assert t.stats is not None
        if averages and t.batches is not None:
            numbers = numbers._replace(momentum=1 / (int(t.batches) + 1))
        if count and exchange is None:
            forward.staged(stages, numbers)(*t, partials)
        else:
            if count:
                forward.staged(REDUCE | FINISH, numbers)(*t, partials)
            mean, var = t.stats[:2] if count else t.stats[:2].zero_()
            if exchange is not None:
                counts, mean, squares = exchange.moments(torch.stack((torch.full_like(mean, count), mean, var * count)))
                count = int(counts[0])
                torch.stack((mean, squares / max(count, 1)), out=t.stats[:2])
            forward.staged(APPLY, numbers._replace(population=float(count)))(*t, partials)
        if chain.masked:
            t.stats[2] = count
        return None

    return launch


def _grouped_backward(backward: Pass, whole: Callable[..., None], like: Backward) -> Launch:
    """Each sample leaves its share of the parameters' gradients, and a second kernel adds them up."""
    plan, shares = backward.plan, backward.shares
    assert shares is not None
    sizes = {"samples": plan.samples, "channels": plan.channels}
    bound = add_shares().bind(shares=shares, grad_weight=like.grad_weight, grad_bias=like.grad_bias, **sizes)
    add = bound.reusable(runtime.Step(-(-plan.channels // LANES), -(-_SHARES_GRAIN // plan.samples)))
    new_shares = allocator(shares)

    def launch(tensors: tuple, exchange: Exchange | None) -> None:
        t = Backward._make(backward.with_bitmaps(tensors)[0])
        whole(*t, backward.new_partials(), shares := new_shares())
        add(shares, t.grad_weight, t.grad_bias)

    return launch


def _backward(chain: Chain, backward: Pass, like: Backward) -> Launch:
    measured = chain.norm == "batch"
    stages = REDUCE | FINISH | MERGE | APPLY if chain.measures() else REDUCE | FINISH if backward.sums else APPLY
    whole = backward.staged(stages)
    if backward.has_shares:
        return _grouped_backward(backward, whole, like)

    def launch(tensors: tuple, exchange: Exchange | None) -> None:
        tensors, kept = backward.with_bitmaps(tensors) if backward.has_bitmaps else (tensors, backward.kept)
        partials = backward.new_partials()
        if not measured or (exchange is None and not chain.masked):
            return whole(*tensors, partials)
        numbers = numbers_of(chain, *kept)
        if exchange is None:
            return backward.staged(stages, numbers)(*tensors, partials)
        assert partials is not None
        backward.staged(REDUCE | FINISH)(*tensors, partials)
        partials[:2] = exchange.means(partials[:2])
        return backward.staged(APPLY, numbers._replace(population=1.0))(*tensors, partials)

    return launch


def prepare_backward(chain: Chain, like: Backward) -> Launch:
    backward = Pass(chain, like)
    launch = _backward(chain, backward, like)
    if like.grad_slopes is None:
        return launch
    new_sums = allocator(placeholder(torch.float64, backward.plan.splits, backward.plan.channels))

    def launch_and_add_splits(tensors: tuple, exchange: Exchange | None) -> None:
        t, sums = Backward._make(tensors), new_sums()
        assert t.grad_slopes is not None
        launch(t._replace(grad_slopes=sums), exchange)
        t.grad_slopes.copy_(sums.sum(0))

    return launch_and_add_splits
