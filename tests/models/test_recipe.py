"""The default recipe."""

import dataclasses

import pandas as pd
import pytest
import torch

import disen_ops
from disen_ops import Graph
from disen_ops.data.joint import joint_graph
from disen_ops.data.split import Split
from disen_ops.data.synthetic import planted_split, tastes
from disen_ops.models import DCCF, DCCFConfig, DisCoConfig
from disen_ops.models.objectives import spectral_start
from disen_ops.models.recipe import RecipeConfig
from disen_ops.training import plan
from disen_ops.training.resources import job_bytes

DATA = planted_split("film", tastes(600, 6, 0), 300, 9_000, 6)


@torch.no_grad()
def test_dccf_calibrates_on_its_present_tables_and_keeps_none():
    model = DCCF(DATA.train, DCCFConfig.preset(dim=8)).eval()
    before = model.embeddings()
    model.calibrate(lambda: model.embeddings().users[0, -1].item())  # more is always better
    after = model.embeddings()
    assert after.users[0, -1] > before.users[0, -1]
    assert torch.equal(after.items, before.items)
    model.item_embedding.weight += 1
    assert not torch.equal(model.embeddings().items, before.items)


@pytest.mark.parametrize("model", ["dccf", "lightgcn"])
def test_defaults_learn_and_choose_on_validation_alone(model):
    other = dataclasses.replace(DATA, test=Graph.from_edges([0], [0], DATA.test.shape))
    run, blind = (disen_ops.fit(data, model=model) for data in (DATA, other))
    popular = run.metrics["baselines"]["popularity"]["test"]["recall@20"]
    assert run.metrics["test"]["recall@20"] > 1.5 * popular
    assert run.model.config.score_temperature > 0.2  # this data is noisy
    assert run.metrics["valid"]["recall@20"] >= max(record["score"] for record in run.history)
    torch.testing.assert_close(run.model.state_dict(), blind.model.state_dict(), rtol=0, atol=0)


def test_what_is_given_is_kept_and_what_cannot_apply_is_refused():
    given = {"score_temperature": 0.11, "popularity_weight": 0.0}
    run = disen_ops.fit(DATA, epochs=1, compare=False, **given)
    assert run.description["config"].items() >= given.items()
    assert not run.tables[0].users[:, -1].any()
    for settings in ({"sampling": "users"}, {"preset": "rlmrec", "degree_power": 0.5}):
        with pytest.raises(ValueError, match="has no effect"):
            disen_ops.fit(DATA, **settings)


def test_the_start_finds_the_communities():
    users, items = torch.randint(50, (2, 1500))
    graph = Graph.from_edges(users, items * 2 + users % 2, (51, 100)).binary()
    rows = torch.nn.functional.normalize(spectral_start(graph.bipartite().normalized(), 4))
    cosines, same = rows[:50] @ rows[:50].T, torch.arange(50)[:, None] % 2 == torch.arange(50) % 2
    assert cosines[same].mean() > cosines[~same].mean() + 0.3
    tiny = Graph.from_edges([0], [0], (2, 1)).bipartite().normalized()
    assert spectral_start(tiny, 128).isfinite().all()


def test_weights_count():
    """Everyone has items 0 and 1, but user 0 has had the first far more often."""
    graph = Graph.from_edges([0, 0, 1, 1], [0, 1, 0, 1], (2, 3), [9, 1, 1, 9])
    model = DCCF(graph, DCCFConfig.preset(dim=8, score_temperature=0.5))
    adam = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(10):
        for batch in model.batches(graph):
            adam.zero_grad()
            model.loss(*batch)["softmax"].backward()
            adam.step()
    assert model.embeddings().scores(torch.arange(2)).argmax(dim=1).tolist() == [0, 1]


def test_the_width_shrinks_to_fit_unless_it_is_given(monkeypatch):
    room = job_bytes(DCCF, DCCFConfig.preset(dim=48), DATA) / 0.7999
    monkeypatch.setattr("disen_ops.common.limits.memory_bytes", lambda sharing: room)
    request = plan.Request((DATA, None), None, None, None, 0, {})
    with pytest.warns(UserWarning, match="dim is 48 and not 192, to fit in"):
        assert plan.planned(request, {}).config.dim == 48
    with pytest.raises(ValueError, match="training would need"):
        disen_ops.fit(DATA, dim=40_000)


def test_thirty_rows_and_no_validation():
    rows = pd.DataFrame([(u, (u // 5) * 4 + i % 4) for u in range(10) for i in range(u, u + 3)])
    rows.columns = ["user", "item"]
    run = disen_ops.fit(rows, valid_share=0, test_share=0)
    assert len(run.history) == 3
    assert run.recommend("0", k=1, using="model")[0].item == "3"


def test_a_sample_of_users_validates():
    run = disen_ops.fit(DATA, epochs=1, validation_users=50, popularity_weight=0, compare=False)
    assert run.history[0]["score"] != run.metrics["valid"]["recall@20"]
    assert run.history[0]["score"] == pytest.approx(run.metrics["valid"]["recall@20"], abs=0.15)


def test_a_user_of_both_domains_is_one_node():
    a, b = Graph.from_edges([0, 1], [0, 1], (2, 2)), Graph.from_edges([0, 1], [0, 0], (2, 1))
    graph, places = joint_graph(a, b, torch.tensor([[1, 0]]))
    assert graph.to_torch().to_dense().tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 1]]
    assert [each.tolist() for each in places] == [[0, 1, 3, 4], [1, 2, 5]]


def test_tune_prints_the_options_of_its_best_trial(cli, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr("disen_ops.training.search.time.monotonic", lambda: next(clock))
    shared = ["lightgcn", "films.csv", "--set", "dim=8", "--epochs", "2"]
    status, out, err = cli("tune", *shared, "--seconds", "25")
    trials = sorted(err.splitlines())
    assert (status, len(trials) > 2, "dim" in out) == (0, True, False)
    assert trials[-1].endswith(out.strip())
    assert cli("train", *shared, *out.split(), "--out", "run")[0] == 0
    assert f"valid {disen_ops.load('run').metrics['valid']['recall@20']:.4f}" in trials[-1]
    assert "number of seconds" in cli("tune", *shared, "--seconds", "0")[0]


def test_the_estimate_counts_the_neighbours_that_can_exist():
    class Weightless(DCCF):
        peak_bytes = classmethod(lambda *_: 0)

    def estimate(basket, items=400_000):
        shape = items // basket + 1, items
        graph = Graph.from_edges(torch.arange(items) // basket, torch.arange(items), shape)
        none = Graph.from_edges([], [], graph.shape)
        data = Split("shop", graph, none, none, [""] * graph.shape[0], [""] * items)
        return job_bytes(Weightless, DCCFConfig(), data)

    assert estimate(basket=400) - estimate(basket=1) > 12 * 2**26  # what is stored of them alone
    assert estimate(basket=31) - estimate(basket=1) < 30 * 12_000_000


@pytest.mark.parametrize(
    ("config", "users", "given", "precision"),
    [
        (DCCFConfig, 300, [], "bf16"),
        (DCCFConfig, 300, ["precision"], "fp32"),
        (DCCFConfig, 100, [], "fp32"),
        (DisCoConfig, 300, [], "bf16"),
        (RecipeConfig, 300, [], "fp32"),
    ],
)
def test_the_papers_models_train_in_16_bits_on_all_but_small_data(config, users, given, precision):
    graphs = [Graph.from_torch(torch.ones(users, 200))] * (1 + (config is DisCoConfig))
    assert config.preset().suited([*given, "score_temperature"], *graphs).precision == precision
