"""A trained model goes on to learn from more events, with no validation."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.data.problem import Data, domains_of
from disen_ops.data.split import Split
from disen_ops.models.base import Model
from disen_ops.ops.propagate import propagate
from disen_ops.training.building import built
from disen_ops.training.trainer import Trainer

SHARE, FEWEST_STEPS = 0.25, 8
"""How long it trains: this share of the steps that it has had, but at least this many."""
RATE = 0.5
"""Of the learning rate. A new Adam takes full steps at first, which undo some of the training."""


def continued(model: Model, old: Data, new: Data, seed: int, steps_trained: int) -> Model:
    """The same model on `new`, whose users and items are matched to those of `old` by id.

    If there are new ones and the model declares no `node_tables`, it trains from the start.
    """
    config, device = model.config, next(model.parameters()).device
    grown = built(type(model), new, config, seed, device, started=False)
    if _inherit(grown, model, domains_of(new), domains_of(old)):
        steps_trained = min(steps_trained, max(FEWEST_STEPS, math.ceil(SHARE * steps_trained)))
        rate = RATE
    else:
        grown, rate = built(type(model), new, config, seed, device), 1.0
    falling_steps = steps_trained if config.falling_steps else 0
    config = dataclasses.replace(config, patience=0, falling_steps=falling_steps)
    trainer = Trainer(grown, new, config, seed + 1)  # first, as it has the ranks' items agree
    with _keeping_loners(grown, domains_of(new)):
        trainer.train_for(steps_trained, rate)
    return grown.eval()


@contextlib.contextmanager
def _keeping_loners(model: Model, domains: Sequence[Split]) -> Iterator[None]:
    """Puts back the rows of users who share no item with anyone, and those of their items.

    Training only pushes them away from everyone else, and so toward each other.
    """
    tables = [model.get_parameter(name).detach() for name in model.node_tables]
    nodes = []
    for graph in (domain.train.binary() for domain in domains):
        users = graph @ (graph.T.degrees() > 1).float() == 0
        users &= graph.degrees() > 0
        nodes += [users, graph.T @ users.float() > 0]
    masks = torch.cat(nodes).to(tables[0].device).split([*map(len, tables)]) if tables else ()
    kept = [(table, mask, table[mask]) for table, mask in zip(tables, masks, strict=True)]
    yield
    for table, mask, rows in kept:
        table[mask] = rows


@torch.no_grad()
def _inherit(grown: Model, model: Model, new: Sequence[Split], old: Sequence[Split]) -> bool:
    """Gives `grown` the trained state, and tells whether that fits it."""
    state, fresh, names = dict(model.state_dict()), grown.state_dict(), model.node_tables
    if names:
        trained = _by_domain([state[name] for name in names], old)
        untrained = _by_domain([fresh[name] for name in names], new)
        rows = torch.cat([*map(_grown, trained, untrained, old, new)])
        state |= zip(names, rows.split([len(fresh[name]) for name in names]), strict=True)
    is_same = [(d.user_ids, d.item_ids) for d in new] == [(d.user_ids, d.item_ids) for d in old]
    fits = (names or is_same) and all(state[name].shape == t.shape for name, t in fresh.items())
    if fits:
        grown.load_state_dict(state)
    return bool(fits)


def _by_domain(tables: list[Tensor], domains: Sequence[Split]) -> Sequence[Tensor]:
    rows: Sequence[Tensor] = torch.cat(tables).split([sum(d.train.shape) for d in domains])
    return rows


def _places(ids: Sequence[str], known: Sequence[str], first: int) -> list[int]:
    numbers = {name: number for number, name in enumerate(known, first)}
    return [numbers.get(name, -1) for name in ids]


def _grown(table: Tensor, untrained: Tensor, old: Split, new: Split) -> Tensor:
    """A node that was never trained starts among its neighbours, at the usual length."""
    users = _places(new.user_ids, old.user_ids, 0)
    places = torch.tensor(users + _places(new.item_ids, old.item_ids, len(old.user_ids)))
    degrees = torch.cat([old.train.degrees(), old.train.T.degrees()])
    is_known = ((places >= 0) & (degrees[places] > 0)).to(table.device)[:, None]
    rows = table.flatten(1)[places.to(table.device)] * is_known
    graph = new.train.binary().bipartite().to(table.device)
    newcomers = (~is_known[:, 0] & (graph.degrees() > 0)).nonzero()[:, 0]
    nodes = graph.axes[0]
    length = nodes.total(torch.sum, rows.norm(dim=1)) / nodes.total(torch.sum, is_known)
    for _ in range(2):  # the second reaches a new user who has only new items
        rows[newcomers] = F.normalize(propagate(graph, rows, rows=newcomers)) * length
    # Those with no trained node near them would all be zero, and so all alike.
    apart = newcomers[~rows[newcomers].any(dim=1)]
    rows[apart] = F.normalize(untrained.flatten(1)[apart]) * length
    return rows.view(-1, *table.shape[1:])
