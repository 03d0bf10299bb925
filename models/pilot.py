"""Chooses the softmax's temperature for some data.

The best temperature runs from 0.1 to 0.8, and no statistic of the graph that we tried foretells
it. A few steps of a narrow LightGCN do, on training edges that are kept from it.
"""

import functools

import torch
from torch import Tensor, nn

from disen_ops import Graph, propagate, topk
from disen_ops.common.adam import Adam
from disen_ops.common.climbing import climb_one
from disen_ops.models.objectives import WholeGraphSoftmax, spectral_start
from disen_ops.ops.unit import unit
from disen_ops.randomness import generator

_LEVELS = range(-1, 5)  # each is 1.4 times the temperature of the one before
_LEAN = 0.3  # in levels: a wider model, trained for longer on more edges, does best a little lower
_WIDTH, _USERS, _HELD_SHARE, _FEWEST_HELD, _DEPTH = 64, 4_000, 0.15, 100, 60


def _temperature(level: float) -> float:
    return float(round(0.14 * 2 ** (level / 2), 2))


class _Pilot:
    def __init__(self, interactions: Graph, asked: Tensor, is_held: Tensor) -> None:
        self.rest, self.asked = interactions.filtered(~is_held), asked
        self.held, self.seen = interactions.filtered(is_held).select(asked), self.rest.select(asked)
        self.graph = self.rest.binary().bipartite().normalized()
        self.start = spectral_start(self.graph, _WIDTH)
        self.is_small = interactions.total_edges < 10_000
        self.nodes = self.graph.axes[0]
        self.steps = min(max(300_000 // self.nodes.length(self.graph.shape[0]), 8), 20)

    def _encoded(self, table: Tensor) -> tuple[Tensor, ...]:
        total = propagate(self.graph, propagate(self.graph, table).add_(table)).add_(table)
        return tuple(total.split(list(self.rest.shape)))

    def trial(self, temperature: float) -> float:
        softmax = WholeGraphSoftmax(self.rest, 256, self.steps, temperature)
        table = nn.Parameter(self.start.clone())
        adam = Adam([{"params": [table]}], lr=0.06)
        for _ in range(self.steps):
            adam.zero_grad()
            with torch.enable_grad(), torch.autocast(table.device.type, torch.bfloat16):
                loss = softmax(*self._encoded(table))
            loss.backward()
            assert table.grad is not None
            self.nodes.average(table.grad)
            adam.step()
        users, items = self._encoded(table.detach())
        return self._quality(unit(users[self.asked]), unit(items))

    def _quality(self, users: Tensor, items: Tensor) -> float:
        """A recall that fades with the rank, which is steadier than one cut-off."""
        rows, cols = self.held.edges()
        ranked = topk(users, items, _DEPTH, self.seen)[1].int()
        edge, place = (ranked[rows] == cols[:, None]).nonzero().unbind(1)
        gains = 1 / (place + 20) / self.held.degrees()[rows[edge]]
        return float(self.rest.axes[0].total(torch.sum, gains))


def best_temperature(interactions: Graph) -> float | None:
    """None if there are too few edges to tell."""

    def draws(count: int) -> Tensor:
        return interactions.weight.new_empty(count).uniform_(
            generator=generator(interactions.device)
        )

    users, count, degrees = interactions.axes[0], interactions.shape[0], interactions.degrees()
    asked = users.drawn(draws, count) < _USERS / users.length(count)
    is_held = users.drawn(draws, interactions.num_edges, degrees) < _HELD_SHARE
    is_held &= asked.repeat_interleave(degrees)
    if users.total(torch.sum, is_held) < _FEWEST_HELD:
        return None
    pilot = _Pilot(interactions, asked.nonzero()[:, 0], is_held)
    trial = functools.cache(lambda level: pilot.trial(_temperature(level)))
    level = climb_one(0, _LEVELS, trial)
    if pilot.is_small:  # its figures are noisy, and its trials cost nothing
        level = max(_LEVELS, key=lambda r: trial(r - 1) + 2 * trial(r) + trial(r + 1))
    low, middle, high = (trial(level + offset) for offset in (-1, 0, 1))
    # The top of a parabola. A flat one's top would be noise, so it is bent toward the middle.
    offset = (high - low) / 2 / max(2 * middle - low - high, 0.08 * middle, 1e-9)
    return _temperature(level + min(max(offset, -1), 1) - _LEAN)
