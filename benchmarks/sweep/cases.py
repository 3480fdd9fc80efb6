"""The catalogue's ops on the sweep's shapes, layouts, modes, dtypes and ways in."""

import itertools
import math

from fastreg.tools.catalogue import CATALOGUE, LAYOUTS, VIEWS, Case
from fastreg.tools.libraries import FASTREG
from fastreg.tools.trial import make_module

DTYPES = ("float32", "bfloat16", "float16", "float64")
COMPILED = ("backend", "inductor")
_IDLE = (  # also timed in eval
    *("dropout", "channel_dropout", "drop_path", "relu_dropout", "relu_dropout_pool"),
    *("attention", "dropout_add_layer_norm"),
)
_GIGABYTE = [Case(op, (80, 64, 224, 224), "channels_last") for op in ("batchnorm", "dropout")]


def op_cases(op):
    """Every shape through the module; then each other factor in turn, on a few sizes."""
    entry = CATALOGUE[op]
    tiny, _, medium, large = sizes = entry.shapes.sizes
    layouts, usual = entry.shapes.layouts, ("training", "eval")
    blocks = [
        ((*sizes, *entry.shapes.unusual), layouts, usual, DTYPES[:1], ["module"]),
        (sizes, VIEWS, usual, DTYPES[:1], ["module"]),
        (sizes, layouts, ("frozen", "no_grad"), DTYPES[:1], ["module"]),
        ((tiny, medium, large), layouts, usual, DTYPES, ["module"]),
        (sizes, layouts, usual, DTYPES[:1], ("function", "converted")),
        (sizes[1:], layouts[-1:], usual, DTYPES[:1], COMPILED),
    ]
    if "converted" in entry.ways:  # the main ops
        blocks.append(([(10 * large[0], *large[1:])], layouts, ["training"], DTYPES[:1], ["module"]))
    ways = (*entry.ways, *["function"] * bool(entry.function))
    has_statistics = bool(ways and list(make_module(Case(op, tiny), FASTREG, "cpu").buffers()))
    for case in (Case(op, *fields) for block in blocks for fields in itertools.product(*block)):
        idles = case.mode in ("eval", "frozen") and not has_statistics
        if idles and not (case.mode == "eval" and case.shape in (tiny, medium) and op in _IDLE):
            continue
        ambiguous = case.shape[1] == 1 or math.prod(case.shape[2:]) == 1
        if case.way in ways and entry.fits(case.shape) and not (ambiguous and case.layout == LAYOUTS[1]):
            yield case


def all_cases():
    return [*dict.fromkeys(case for op in CATALOGUE for case in op_cases(op)), *_GIGABYTE]
