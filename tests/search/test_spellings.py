import random

import pytest

from tests.search.spellings import Spelling, draw_spelling, faults

KNOWN_HARD = [
    Spelling("matmul", ("fill padding",)),
    Spelling("cosine", ("scale", "fill padding with infinity"), "dropout"),
    Spelling("matmul", ("keep the past", "add padding")),
    Spelling("einsum", ("fill the future", "fill padding with infinity"), "rows zeroed afterwards"),
    Spelling("matmul", ("twice",)),
    Spelling("matmul", (), "weights as values"),
    Spelling("function", ("mask",)),
    Spelling("function", ("causal",)),
]


@pytest.mark.parametrize("spelling", KNOWN_HARD + [draw_spelling(random.Random(seed)) for seed in range(8)], ids=repr)
def test_the_backend_gives_eagers_result_whatever_is_hidden(spelling):
    assert not faults(spelling)
