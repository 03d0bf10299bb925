"""The pass of `topk`. torch's own breaks ties as it likes, and is slow on long rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from disen_ops.backends.torch import blocks
from disen_ops.backends.torch.csr import Csr

_LOWEST = torch.finfo(torch.float32).min
"""Stands for a score of -inf, which leaves -inf to mark the places that hold no item."""


def keys_of(scores: Tensor, ids: Tensor) -> Tensor:
    """Integers that order the scores with NaN first, and settle ties for the lower id."""
    bits = (scores + 0.0).view(torch.int32)  # the sum turns -0 into 0
    ranks = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).masked_fill_(scores.isnan(), 0x7FFFFFFF)
    return ranks.long().bitwise_left_shift_(32).sub_(ids)


def _best(scores: Tensor, ids: Tensor, k: int) -> Tensor:
    """The ids of each row's k best."""
    return keys_of(scores, ids).topk(k).values.neg_().bitwise_and_(0xFFFFFFFF)


def topk(
    queries: Tensor, items: Tensor, k: int, offsets: Tensor | None, cols: Tensor | None
) -> tuple[Tensor, Tensor]:
    def write_scores(block: slice, out: Tensor) -> None:
        torch.mm(queries[block], items.T, out=out).clamp_(min=_LOWEST)

    scores, ids = best_in_rows(write_scores, items, len(queries), k, offsets, cols)
    return scores.masked_fill_(scores == _LOWEST, -torch.inf), ids


def best_in_rows(
    write_scores: Callable[[slice, Tensor], None],
    items: Tensor,
    rows: int,
    k: int,
    offsets: Tensor | None,
    cols: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Ranks a block of rows at a time, without -inf and the entries of a sparse pattern.

    The k best items lie in the k groups of neighbouring ids that have the best maxima.

    Args:
        write_scores: fills its second argument with the scores of some rows.
        items: a tensor with a row for each item, of the scores' type and device.
    """
    out = items.new_full((rows, k), -torch.inf)
    ids = torch.full_like(out, -1, dtype=torch.int64)
    count, k = len(items), min(k, len(items))
    if k == 0 or rows == 0:
        return out, ids
    size = 1 if count < 64 * k else 32 if count < 4096 * k else 128
    groups = -(-count // size)
    width, places = groups * size, torch.arange(max(groups, size), device=out.device)
    # Without groups, every score also needs a key.
    parts = blocks.of_rows(out, rows, width * (4 if size == 1 else 1), max(64, 2**21 // width))
    buffer = out.new_full((parts[0].stop * width + 1,), -torch.inf)  # the last place is spare
    if offsets is not None and cols is not None:
        skipped = Csr(offsets, cols).heads.long().mul_(width).add_(cols)
    for b in parts:
        scores = buffer[: blocks.length(b) * width].view(-1, width)
        write_scores(b, scores[:, :count])
        if offsets is not None:
            near = skipped[offsets[b.start] : offsets[b.stop]] if blocks.on_cpu(out) else skipped
            buffer.index_fill_(0, (near - b.start * width).clamp_(-1, len(buffer) - 1), -torch.inf)
        if size == 1:
            best = _best(scores, places[:count], k)
        else:
            chosen = _best(scores.view(-1, groups, size).amax(dim=2), places[:groups], k)
            members = (chosen[:, :, None] * size + places[:size]).flatten(1)
            best = _best(scores.gather(1, members), members, k)
        out[b, :k], ids[b, :k] = scores.gather(1, best), best
    return out, ids.masked_fill_(out == -torch.inf, -1)
