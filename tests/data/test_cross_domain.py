import pandas as pd
import pytest
import torch

from disen_ops.data.loading import load_data, load_domains
from disen_ops.data.options import DataOptions
from disen_ops.data.problem import graphs_of
from disen_ops.data.summary import describe
from disen_ops.data.synthetic import planted_split, tastes
from disen_ops.evaluation.twins import twin_rows
from disen_ops.graph import Graph
from disen_ops.models import DisCo, DisCoConfig
from tests.data.tables import asks


def write_cdrib(root, held_out_item=9):
    """Users 0-3 train in both; 4 is cold in video and 5 in game; 6 and 7 are different people."""
    for folder, cold in (("game_video", 5), ("video_game", 4)):
        (root / folder).mkdir(exist_ok=True)
        train = [
            (user, (user + step) % 10) for user in range(8) if user != cold for step in range(4)
        ]
        for name, rows in (
            ("train", train),
            ("valid", [(cold, 0)]),
            ("test", [(cold, held_out_item)]),
        ):
            (root / folder / f"{name}.txt").write_text("".join(f"{u}\t{i}\n" for u, i in rows))
    return root / "game_video"


def frame(users, prefix):
    return pd.DataFrame(
        [(f"u{u}", f"{prefix}{(u + n) % 15}") for u in users for n in range(5)],
        columns=["user", "item"],
    )


def model_and_batches(data):
    torch.manual_seed(0)
    model = DisCo(*graphs_of(data), DisCoConfig(dim=8, batch_size=64, batches_per_epoch=5))
    return model, list(model.batches(*graphs_of(data)))


@pytest.mark.parametrize("both_given", [False, True])
def test_equal_ids_above_the_overlap_are_two_people(tmp_path, both_given):
    data = load_domains(write_cdrib(tmp_path), tmp_path / "video_game" if both_given else None)
    game, video = data.domains
    assert set(game.user_ids) & set(video.user_ids) == set("012345")
    assert (game.user_ids[6:], video.user_ids[6:]) == (["game:6", "game:7"], ["video:6", "video:7"])
    assert model_and_batches(data)[0].overlap.tolist() == [[user, user] for user in range(4)]
    assert not data.direction(0).seen().degrees()[6:].any()


@pytest.mark.parametrize("layout", ["cdrib", "tables"])
def test_cold_users_reach_no_graph_sampler_or_decoder(tmp_path, layout):
    sources = (
        (write_cdrib(tmp_path),)
        if layout == "cdrib"
        else (frame(range(40), "a"), frame(range(10, 60), "b"))
    )
    data = load_domains(*sources)
    model, batches = model_and_batches(data)
    for side, domain in enumerate(data.domains):
        cold = (domain.valid.degrees() + domain.test.degrees()).nonzero()[:, 0]
        assert len(cold)
        assert not model.domains[side].adjacency.graph.degrees()[cold].any()
        assert not torch.isin(model.overlap[:, side], cold).any()  # the decoders' only users
        for batch in (step[side] for step in batches):
            assert not torch.isin(torch.cat([batch.users, batch.contrast_users]), cold).any()
            users, items = (
                torch.cat([batch.users, model.overlap[batch.pairs, side]]),
                torch.cat([batch.items, batch.pair_items]),
            )
            is_edge = domain.train.to_torch().to_dense()[users[:, None], items]
            assert is_edge[:, 0].all()
            assert not is_edge[:, 1:].any()


def test_training_does_not_depend_on_what_is_held_out(tmp_path):
    def losses(item):
        model, batches = model_and_batches(load_domains(write_cdrib(tmp_path, item)))
        return [model(*batch) for batch in batches]

    torch.testing.assert_close(losses(9), losses(3), rtol=0, atol=0)


def test_cold_start_split():
    frames = frame(range(60), "a"), frame(range(10, 90), "b")
    data = load_domains(*frames, seed=3)
    assert (len(data.shared), len(data.overlap())) == (50, 40)
    assert all(data.domains[0].user_ids[a] == data.domains[1].user_ids[b] for a, b in data.shared)
    assert [d.seen().num_edges for d in data.domains] == [300, 400]
    assert [d.valid.num_edges + d.test.num_edges for d in data.domains] == [25, 25]
    prints = [load_domains(*frames, seed=seed).summary()["fingerprint"] for seed in (3, 4)]
    assert data.summary()["fingerprint"] == prints[0] != prints[1]


def test_the_papers_filters():
    rare = pd.DataFrame({"user": ["u1", "new"], "item": ["rare", "a1"]})
    options = DataOptions(min_user_interactions=5, min_item_interactions=10)
    data = load_domains(pd.concat([frame(range(60), "a"), rare]), frame(range(60), "b"), options)
    assert data.domains[0].train.shape == (60, 15)


def test_no_user_in_common():
    swapped = frame(range(30), "b").rename(columns={"user": "item", "item": "user"})
    with asks(r"no users in common.*swapped"):
        load_domains(frame(range(30), "a"), swapped)


def test_a_cold_user_who_also_trains_is_refused(tmp_path):
    folder = write_cdrib(tmp_path)
    (folder / "test.txt").write_text("2\t9\n")
    with asks("user 2 is held out of game but trains in it too"):
        load_domains(folder)


def test_twins():
    source = Graph.from_edges([0, 1, 2, 2, 3, 4], [0, 0, 1, 2, 0, 1], (5, 3))
    target = Graph.from_edges([0, 1, 2], [1, 1, 0], (5, 2))  # target 1 is source 0; 0 has one user
    held_out = Graph.from_edges([3, 3, 4, 4], [0, 1, 0, 1], (5, 2))
    assert twin_rows(source, target, held_out).tolist() == [False, True, False, False]


def test_a_cdrib_folder_alone_is_two_domains(tmp_path):
    folder = write_cdrib(tmp_path)
    assert [domain.name for domain in load_data(folder).domains] == ["game", "video"]
    assert load_data(folder, domains=1).name == "game_video"
    with asks("takes one domain"):
        load_data(folder, folder, domains=1)
    with asks("needs two domains"):
        load_data(frame(range(9), "a"), domains=2)


def test_two_folders_of_splits(tmp_path):
    tables = {name: frame(range(30), name) for name in "ab"}
    for name, table in tables.items():
        (tmp_path / name).mkdir()
        table[::2].to_csv(tmp_path / name / "train.csv")
        table[1::2].to_csv(tmp_path / name / "test.csv")
    folders, whole = load_data(tmp_path / "a", tmp_path / "b"), load_data(*tables.values())
    assert folders.summary()["fingerprint"] == whole.summary()["fingerprint"]


@pytest.mark.parametrize("are_the_same_people", [True, False])
def test_unrelated_domains_are_told(are_the_same_people):
    a = planted_split("a", tastes(300, 8, 0), 200, 4000, 8, seed=2)
    b = planted_split("b", tastes(300, 8, 0 if are_the_same_people else 1), 200, 4000, 8, seed=3)
    told = "\n".join(describe(load_data(a, b).summary()))
    assert ("tell nothing" in told) != are_the_same_people
