"""Which rows a rank holds."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops.graph.spread import Holding


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3)), min_size=1, max_size=8), st.data())
def test_a_stretch_is_that_of_the_whole_mask(runs, data):
    is_held, lengths = map(torch.tensor, zip(*runs, strict=True))
    holding, mask = (
        Holding(is_held.nonzero()[:, 0], len(runs), lengths),
        is_held.repeat_interleave(lengths),
    )
    start = data.draw(st.integers(0, len(mask)))
    stop = data.draw(st.integers(start, len(mask)))
    found, before = holding.within(start, stop)
    assert (found.tolist(), before) == (mask[start:stop].tolist(), mask[:start].sum())
    assert holding.taken(torch.arange(len(mask))).equal(mask.nonzero()[:, 0])
