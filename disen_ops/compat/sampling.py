"""Negatives, or an epoch of training triples, in one call."""

import weakref
from typing import Any

import torch
from torch import Tensor

from disen_ops.compat.interactions import ids_of, pattern_of
from disen_ops.data.sampling import EdgeSampler, NegativeSampler
from disen_ops.graph import Graph

_samplers: weakref.WeakKeyDictionary[Graph, NegativeSampler] = weakref.WeakKeyDictionary()


def sample_negatives(interactions: Any, users: Any, count: int | None = None) -> Tensor:
    """For each entry of `users`, a uniform item that the user has not interacted with.

    Draws are independent, and come from torch's generator.

    Args:
        interactions: [U, I]; a scipy matrix, a sparse or dense tensor, or a Graph.
        users: [B] ids, as a tensor, array or list.
        count: how many to draw for each.

    Returns:
        int64 ids, [B] or [B, count], on the device of `users`.
    """
    _check_count("sample_negatives", count)
    seen = pattern_of("sample_negatives: interactions", interactions, _device(users))
    users = ids_of("sample_negatives: users", users, seen.shape[0])
    if (sampler := _samplers.get(seen)) is None:
        sampler = _samplers[seen] = NegativeSampler(seen)
    if len(full := users[sampler.unseen[users] == 0]):
        raise ValueError(f"sample_negatives: user {int(full[0])} has every item, so no negative")
    if count is not None:
        users = users[..., None].expand(*users.shape, int(count))
    return sampler.sample(users.contiguous())


def sample_triples(interactions: Any, count: int | None = None, *, by_user: bool = False) -> Tensor:
    """[count, 3] rows of (user, item, negative), on the device of `interactions`.

    By default it is an epoch: every interaction once, shuffled. A user who has every item is
    left out.

    Args:
        interactions: as for `sample_negatives`.
        count: draws this many interactions instead, with replacement.
        by_user: draws a uniform user and then one of their items, with replacement.
    """
    _check_count("sample_triples", count)
    seen = pattern_of("sample_triples: interactions", interactions, _device(interactions))
    if seen.num_edges == 0:
        raise ValueError("sample_triples: interactions is empty")
    sampler = EdgeSampler(seen)
    size = sampler.num_edges if count is None else int(count)
    if count is None and not by_user:
        users, items = next(sampler.one_pass(size))
    else:
        users, items = (sampler.by_user if by_user else sampler.by_edge)(size)
    return torch.stack([users, items, sampler.negatives.sample(users)], dim=1)


def _check_count(call: str, count: int | None) -> None:
    if count is not None and (count != int(count) or count < 0):
        raise ValueError(f"{call}: count must be a whole number, not {count}")


def _device(value: Any) -> torch.device:
    return value.device if isinstance(value, Tensor | Graph) else torch.device("cpu")
