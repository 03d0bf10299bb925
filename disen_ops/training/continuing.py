"""A trained model goes on to learn from more events, with no validation."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from disen_ops.data.problem import Data, domains_of
from disen_ops.data.split import Split
from disen_ops.models.base import Model
from disen_ops.training.trainer import Trainer, built

SHARE, FEWEST_STEPS = 0.25, 8
"""How long it trains: this share of the steps that it has had, but at least this many."""
RATE = 0.5
"""Of the learning rate. A new Adam takes full steps at first, which undo some of the training."""


def continued(model: Model, old: Data, new: Data, seed: int, steps_trained: int) -> Model:
    """The same model on `new`, whose users and items are matched to those of `old` by id.

    If it is not plain which parameters hold a row for each of them, it trains from the start.
    """
    config, device = model.config, next(model.parameters()).device
    grown = built(type(model), new, config, seed, device, started=False)
    if _inherit(grown, model, domains_of(new), domains_of(old)):
        steps_trained = min(steps_trained, max(FEWEST_STEPS, math.ceil(SHARE * steps_trained)))
        rate = RATE
    else:
        grown, rate = built(type(model), new, config, seed, device), 1.0
    trainer = Trainer(grown, new, dataclasses.replace(config, patience=0), seed + 1)
    for group in trainer.optimizer.param_groups:
        group["lr"] *= rate
    trainer.train_for(steps_trained)
    return grown.eval()


def _node_tables(model: Model, domains: Sequence[Split]) -> list[list[str]] | None:
    """For each domain, the names of one table of users and then items, or of one of each."""
    shapes = [domain.train.shape for domain in domains]
    sizes = {size for shape in shapes for size in (*shape, sum(shape))}
    fitting = {name: p for name, p in model.named_parameters() if p.dim() and len(p) in sizes}
    row = max(fitting.values(), key=len).shape[1:] if fitting else None  # a [dim, K] is no table
    found = {name: len(p) for name, p in fitting.items() if p.shape[1:] == row}
    for layouts in itertools.product(*([(sum(shape),), shape] for shape in shapes)):
        if [*found.values()] == [size for layout in layouts for size in layout]:
            names = iter(found)
            return [list(itertools.islice(names, len(layout))) for layout in layouts]
    return None


@torch.no_grad()
def _inherit(grown: Model, model: Model, new: Sequence[Split], old: Sequence[Split]) -> bool:
    state, fresh, tables = dict(model.state_dict()), grown.state_dict(), _node_tables(model, old)
    for names, after, before in zip(tables or (), new, old, strict=False):
        rows = _grown(torch.cat([state[name] for name in names]), after, before)
        state |= zip(names, rows.split([len(fresh[name]) for name in names]), strict=True)
    is_same = [(d.user_ids, d.item_ids) for d in new] == [(d.user_ids, d.item_ids) for d in old]
    fits = (tables or is_same) and all(state[name].shape == t.shape for name, t in fresh.items())
    if fits:
        grown.load_state_dict(state)
    return bool(fits)


def _grown(table: Tensor, new: Split, old: Split) -> Tensor:
    """A node that was never trained starts among its neighbours, at the usual length."""
    users, items = (
        [numbers.get(name, -1) for name in ids]
        for ids, numbers in (
            (new.user_ids, {name: n for n, name in enumerate(old.user_ids)}),
            (new.item_ids, {name: n for n, name in enumerate(old.item_ids, len(old.user_ids))}),
        )
    )
    places = torch.tensor(users + items)
    degrees = torch.cat([old.train.degrees(), old.train.T.degrees()])
    is_known = ((places >= 0) & (degrees[places] > 0)).to(table.device)[:, None]
    rows = table.reshape(len(table), -1)[places.to(table.device)] * is_known
    length = rows.norm(dim=1).sum() / is_known.sum()
    graph = new.train.binary().bipartite().to(table.device)
    for _ in range(2):  # the second reaches a new user who has only new items
        around = torch.nn.functional.normalize(graph @ rows) * length
        rows = torch.where(is_known, rows, around)
    return rows.view(-1, *table.shape[1:])
