"""How attention is divided into tiles and tasks, by shape alone, and what a thread keeps in its scratch space."""

from typing import Any, NamedTuple

from torch import Tensor

from fastreg_kernels.attention import Attention, Backward, Forward, noise_shape
from fastreg_kernels.cpu.attention.matrices import round_up
from fastreg_kernels.cpu.simd import LANES
from fastreg_kernels.noise import terms

QUERIES, KEYS = 64, 128  # of a tile
_TASKS = 64  # the number of tasks to aim for, so as to fill that many cores
_PANEL = 4  # the most query tiles in one forward task. They share each copy of the keys

Regions = dict[str, tuple[Any, Any]]  # the rows and columns of each scratch matrix


class Strides(NamedTuple):
    batch: int
    head: int
    row: int
    column: int

    @classmethod
    def of(cls, tensor: Tensor | None) -> "Strides":
        """The tensor's strides, with 0 along an axis that broadcasts."""
        if tensor is None:
            return cls(0, 0, 0, 0)
        return cls(*(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)))


class Problem(NamedTuple):
    batches: int
    heads: int
    group: int  # query heads for each key head
    queries: int
    keys: int
    key_size: int
    value_size: int
    draws: int  # random decisions for each query
    causal: int
    threshold: int
    kept_scale: float
    scale: float

    @classmethod
    def of(cls, settings: Attention, like: Forward | Backward) -> "Problem":
        batches, heads, queries, draws = noise_shape(like.query, like.key)
        _, key_heads, keys, key_size = like.key.shape
        sizes = batches, heads, heads // key_heads, queries, keys, key_size, like.value.shape[3], draws
        noise = terms("dropout", settings.p)
        return cls(*sizes, int(settings.causal), noise.threshold, noise.scale, float(settings.scale))


def count(size: Any, part: Any) -> Any:
    return (size + part - 1) // part


def pitch(columns: Any) -> Any:
    """The row stride of a scratch matrix: an odd number of cache lines, so that a column uses all the cache's sets."""
    return round_up(columns, LANES) | LANES


def scratch_size(regions: Regions) -> Any:
    return sum(round_up(rows, LANES) * pitch(columns) for rows, columns in regions.values())


class ForwardPlan(NamedTuple):
    """A task is a panel of one head's queries, with all the keys."""

    tasks: int
    panel: int  # the queries in a task

    @classmethod
    def of(cls, problem: Problem) -> "ForwardPlan":
        heads, tiles = problem.batches * problem.heads, count(problem.queries, QUERIES)
        panel = QUERIES * max(1, min(_PANEL, tiles, heads * tiles // _TASKS))
        return cls(heads * count(problem.queries, panel), panel)

    def regions(self, problem: Problem) -> Regions:
        return {
            "query_t": (problem.key_size, self.panel),
            "out_t": (problem.value_size, self.panel),
            "stats": (2, self.panel),
            "key": (KEYS, problem.key_size),
            "value": (KEYS, problem.value_size),
            "scores": (KEYS, QUERIES),
            "rows": (QUERIES, KEYS + problem.key_size + problem.value_size),
        }


class BackwardPlan(NamedTuple):
    """How backward is divided. Heads that add to the same gradient, of a key or of the mask, form a team. They run one
    after another within a task, each as one turn.

    If there are few teams, the tiles of queries and of keys are each dealt round-robin into `hands` sets, like cards.
    In round r, a task takes hand h of the keys and hand h + r of the queries. So no two tasks of a round share a row of
    any gradient, every sum has a fixed order, and nothing is computed twice. Unlike contiguous ranges, dealt hands give
    causal tasks equal work.
    """

    tasks: int  # in each round
    hands: int
    turns: int  # in each task
    team_key_heads: int

    @classmethod
    def of(cls, problem: Problem, grad_mask: Tensor | None) -> "BackwardPlan":
        key_heads = problem.heads // problem.group
        team_batches = problem.batches if grad_mask is not None and grad_mask.shape[0] == 1 else 1
        team_key_heads = key_heads if grad_mask is not None and grad_mask.shape[1] == 1 else 1
        teams = problem.batches // team_batches * (key_heads // team_key_heads)
        # Each round copies every row again, which costs a third more with hands of 128 keys. The more teams there are,
        # the less that extra parallelism is needed, so the hands get larger.
        tiles = count(min(problem.queries, problem.keys), KEYS)
        hands = count(tiles, max(count(tiles, count(_TASKS, teams)), round(teams**0.5)))
        return cls(teams * hands, hands, team_batches * team_key_heads, team_key_heads)

    def regions(self, problem: Problem) -> Regions:
        keys = count(count(problem.keys, KEYS), self.hands) * KEYS
        return {
            "query": (QUERIES, problem.key_size),
            "query_t": (problem.key_size, QUERIES),
            "grad_query_t": (problem.key_size, QUERIES),
            "grad_out": (QUERIES, problem.value_size),
            "grad_out_t": (problem.value_size, QUERIES),
            "stats": (3, QUERIES),
            "scores": (KEYS, QUERIES),
            "grad_scores": (KEYS, QUERIES),
            "rows": (QUERIES, KEYS + problem.key_size + problem.value_size),
            "key": (keys, problem.key_size),
            "key_pairs": (keys, count(problem.key_size, 2)),
            "value": (keys, problem.value_size),
            "grad_key": (keys, problem.key_size),
            "grad_value": (keys, problem.value_size),
        }
