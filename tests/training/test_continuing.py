import dataclasses

import pytest
import torch

import disen_ops
from disen_ops import Graph
from disen_ops.data.problem import domains_of
from disen_ops.data.split import CrossSplit
from disen_ops.models import MODELS
from disen_ops.models.base import tables_of
from disen_ops.training.continuing import continued
from tests.samples import DATA


def reversed_with_a_copy_of_the_first_item(domain):
    rows, cols = domain.train.edges()
    users, items = domain.train.shape
    buyers = rows[cols == 0]
    rows, cols = torch.cat([rows, buyers]), torch.cat([items - cols, torch.zeros_like(buyers)])
    train, none = (Graph.from_edges(*e, (users, items + 1)) for e in ((rows, cols), ([], [])))
    ids = ["new", *reversed(domain.item_ids)]
    return dataclasses.replace(domain, train=train, valid=none, test=none, item_ids=ids)


@pytest.mark.parametrize("name", MODELS)
def test_rows_follow_their_ids_and_a_new_item_lands_among_its_like(name):
    old = DATA[MODELS[name].domain_count]
    run = disen_ops.fit(old, model=name, dim=16, epochs=3, compare=False)
    domains = [reversed_with_a_copy_of_the_first_item(domain) for domain in domains_of(old)]
    new = CrossSplit(tuple(domains), old.shared) if domains[1:] else domains[0]
    with torch.no_grad():
        before = run.tables[0].items
    model = continued(run.model, old, new, seed=0, steps_trained=20)
    with torch.no_grad():
        after = tables_of(model)[0].items
    assert torch.cosine_similarity(after[1:].flip(0), before).mean() > 0.8
    assert torch.cosine_similarity(after[0], after[-1], dim=0) > 0.5
