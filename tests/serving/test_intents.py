"""Intents, as groups of a model's items, and a user's shelves."""

import collections
import csv
import io
import json
import re
from pathlib import Path

import pandas as pd
import pytest
import torch

import disen_ops
from disen_ops.models import LightGCN
from disen_ops.report import lists
from disen_ops.report.page import render
from disen_ops.serving import groups
from disen_ops.serving.results import Reason
from tests.samples import BOOKS, FILMS, ONLY_FILMS, shop

STORED = sorted((Path(__file__).parents[1] / "runs/stored_runs").iterdir())
QUICK = {"dim": 16, "epochs": 2, "score_temperature": 0.2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return disen_ops.fit(FILMS, model="lightgcn", out=tmp_path_factory.mktemp("run"), **QUICK)


def commonest(items):
    """The planted intent that most of these items have, and their share."""
    ((name, count),) = collections.Counter(item[-7:] for item in items).most_common(1)
    return name, count / len(items)


def assert_sound(run, user, domain=None):
    """Each shelf is the user's whole list, restricted to an intent."""
    intents, shelves = run.intents(domain=domain), run.shelves(user, 3, 4, domain=domain)
    assert [row.intent for row in intents] == list(range(len(intents)))
    assert sum(row.share for row in intents) == pytest.approx(1)
    whole = [row.item for row in run.recommend(user, 1000, domain=domain)]
    assert 1 <= len({shelf.intent for shelf in shelves}) == len(shelves) <= 3
    for rows in (intents, shelves):
        shares, items = [row.share for row in rows], [i for row in rows for i in row.items]
        assert shares == sorted(shares, reverse=True)
        assert min(shares) > 0
        assert len(set(items)) == len(items)
    for shelf in shelves:
        assert shelf.items == [item for item in whole if item in intents[shelf.intent].items][:4]


def test_the_planted_intents_are_found(run):
    intents = run.intents()
    assert sorted(item for row in intents for item in row.items) == sorted(set(FILMS.item))
    found = [commonest(row.items) for row in run.intents(5)]
    assert {name for name, _ in found} == {f"intent{n}" for n in range(5)}
    assert sum(share for _, share in found) > 0.8 * len(found)
    assert intents[0].share == pytest.approx(FILMS.item.isin(intents[0].items).mean())


def test_they_are_the_same_on_each_load_and_cost_it_nothing(run, threads):
    loaded, state = disen_ops.load(run.path), torch.get_rng_state()
    loaded.recommend("user3")
    assert "groups" not in vars(loaded.catalogues[0])
    assert (loaded.intents(), loaded.shelves("user3")) == (run.intents(), run.shelves("user3"))
    assert torch.get_rng_state().equal(state)


def test_items_beyond_those_fitted_join_a_group_and_untrained_ones_none(monkeypatch):
    monkeypatch.setattr(groups, "_FITTED_ITEMS", 40)
    monkeypatch.setattr(groups, "_BLOCK_ROWS", 7)
    monkeypatch.setattr(groups, "MOST_INTENTS", 3)
    kinds, counts = torch.arange(90) % 3, torch.arange(90.0)
    found = groups.grouped(torch.eye(3)[kinds] + 0.05 * torch.randn(90, 3), counts)
    assert found.labels.tolist() == [-1, *(2 - kinds[1:]).tolist()]
    assert all(members[0] > 60 and members[-1] < 4 for members in found.members)


def test_items_that_are_all_alike_are_one_intent():
    found = groups.grouped(torch.ones(50, 4), torch.ones(50))
    assert (found.shares.tolist(), found.members[0].tolist()) == ([1], list(range(50)))


def test_the_first_shelf_is_of_the_user_s_taste_after_an_update(run):
    updated = run.update(ONLY_FILMS)
    assert_sound(updated, "viewer")
    assert commonest(updated.shelves("viewer", k=5)[0].items)[0] == "intent3"


def test_filters_and_unknown_users(run):
    assert_sound(run, "nobody")
    first, *others = run.shelves("user3")
    gone = run.intents()[first.intent].items
    assert run.shelves("user3", 2, exclude=gone) == others
    assert run.shelves("user3", items=first.items) == [first]
    for bad in ({"k": 0}, {"shelves": 0}, {"shelves": 1.5}):
        with pytest.raises(ValueError, match=f"{next(iter(bad))} must be a whole number"):
            run.shelves("user3", **bad)


def test_a_cold_user_gets_shelves_of_the_other_domain():
    both = disen_ops.fit(pd.concat([FILMS, ONLY_FILMS]), BOOKS, compare=False, refit=False, **QUICK)
    assert_sound(both, "viewer")
    shelves = both.shelves("viewer", k=5)
    assert {item[:4] for shelf in shelves for item in shelf.items} == {"book"}
    assert ("intent3", 1) in [commonest(shelf.items) for shelf in shelves]  # in two smaller groups


def test_a_timed_log_s_shelves_hold_nothing_seen_or_rejected():
    log = shop(users=120).assign(rating=lambda rows: 1 + 4 * (rows.index % 7 > 0))
    run = disen_ops.fit(log, model="lightgcn", min_rating=3, **QUICK)
    assert_sound(run, "u1")
    offered = {item for shelf in run.shelves("u1", 99, 999) for item in shelf.items}
    assert len(offered) > 200
    assert not offered & set(log.item[log.user == "u1"])


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_stored_runs_have_them(folder):
    run = disen_ops.load(folder)
    for problem in run.problems:
        assert_sound(run, "user3", problem.name)


def test_a_tiny_catalogue():
    rows = pd.DataFrame([("a", "x"), ("a", "y"), ("b", "x")], columns=["user", "item"])
    run = disen_ops.fit(rows, model="lightgcn", **QUICK)
    assert [sorted(row.items) for row in run.intents()] == [["x", "y"]]
    assert (run.shelves("a"), run.shelves("b")) == ([], [(0, 1, ["y"])])


def test_the_command(cli, run):
    best = run.intents(2)
    Path("titles.csv").write_text(f'item,title\n{best[0].items[0]},"=Up, Again"\n')
    code, out, _ = cli("intents", str(run.path), "-k", "2", "--item-names", "titles.csv")
    header, first, *rest = csv.reader(io.StringIO(out))
    assert (code, header) == (0, ["intent", "share", "rank", "item"])
    assert first == ["0", f"{best[0].share:.6g}", "1", "'=Up, Again"]
    assert len(rest) == 2 * len(best) - 1
    out = cli("intents", str(run.path), "--user", "user3", "--format", "jsonl")[1]
    assert [*map(json.loads, out.splitlines())] == [row._asdict() for row in run.shelves("user3")]


def test_the_report_s_parts_escape_titles_and_give_no_reason_worth_nothing(run):
    titles = dict.fromkeys(FILMS.item, "<script>")
    for part in (lists.intents, lists.shelves, lists.samples):
        text = "".join(part(run, 0, titles))
        assert "&lt;script&gt;" in text
        assert not re.search(r"<script|\b0%", text)
    assert lists._why([Reason("a", 0.997), Reason("b", 0.003)], {}) == "because of a (100%)"
    assert "%" not in lists._why([Reason("a", 0.004)] * 250, {})


@pytest.mark.long
def test_the_report_lists_the_prototypes_of_a_model_of_one_s_own():
    class Leaning(LightGCN):
        def intents(self, side):
            return {"axes": torch.eye(16)[:2]}, self.embeddings().items[:, :2]

    assert "lean to it most" in render(disen_ops.fit(FILMS, model=Leaning, **QUICK))
