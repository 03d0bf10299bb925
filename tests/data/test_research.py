"""The published splits' files: pickles, LightGCN's lists, SELFRec's triples, and downloads."""

import functools
import http.server
import os
import pickle
import threading

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from disen_ops.common.errors import DataError
from disen_ops.data import published
from disen_ops.data.loading import load_domains, load_split
from disen_ops.data.options import DataOptions
from tests.data.tables import asks

PAIRS = [(0, 1), (0, 3), (2, 0)]
MATRIX = scipy.sparse.coo_matrix(([1.0, 2.0, 1.0, 0.0], ([0, 0, 2, 1], [1, 3, 0, 1])), shape=(4, 5))


def pairs(graph):
    return list(zip(*(ids.tolist() for ids in graph.edges()), strict=True))


def read(folder, **files):
    for name, content in files.items():
        content = content if isinstance(content, bytes) else content.encode()
        (folder / ".".join(name.rsplit("_", 1))).write_bytes(content)
    return load_split(folder)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "kind", ["coo_matrix", "csr_matrix", "csc_matrix", "coo_array", "csr_array"]
)
def test_pickled_matrices(tmp_path, kind, protocol):
    split = read(tmp_path, trn_mat_pkl=pickle.dumps(getattr(scipy.sparse, kind)(MATRIX), protocol))
    assert (pairs(split.train), split.train.shape) == (PAIRS, (4, 5))
    assert split.train.weight.tolist() == [1, 1, 1]


def test_old_module_paths(tmp_path):
    content = (
        pickle.dumps(MATRIX, 2)
        .replace(b"sparse._coo", b"sparse.coo")
        .replace(b"numpy._core", b"numpy.core")
    )
    assert pairs(read(tmp_path, train_pkl=content).train) == PAIRS


@pytest.mark.parametrize("order", "CF")
def test_index_arrays(tmp_path, order):
    content = pickle.dumps(np.array(np.array(PAIRS).T, ">i4", order=order))
    assert pairs(read(tmp_path, train_index_pkl=content).train) == PAIRS


def test_any_other_class_is_refused_without_running_it(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with asks("mkdir, which was not run"):
        read(tmp_path, train_pkl=pickle.dumps(Makes()))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            pickle.dumps(scipy.sparse.coo_matrix(([1], ([0], [0])), shape=(10**12, 3))),
            "from 0 to 1999999",
        ),
        (pickle.dumps(np.array([[object()], [1]])), "not of numbers"),
        (pickle.dumps(np.ones((2, 3))), "not integers"),
        (pickle.dumps({"a": 1}), "neither a sparse matrix"),
        (pickle.dumps(MATRIX)[:-30], "damaged"),
        (b"", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_pickles(tmp_path, content, message):
    with asks(message):
        read(tmp_path, train_pkl=content)


@given(st.integers(0, 400), st.integers(0, 255))
def test_a_damaged_pickle_never_escapes_as_another_error(tmp_path, place, byte):
    content = bytearray(pickle.dumps(MATRIX.tocsr(), 4))
    content[place % len(content)] = byte
    try:
        split = read(tmp_path, train_pkl=bytes(content))
    except DataError as error:
        assert "train.pkl" in str(error) or "no interactions" in str(error)  # noqa: PT017
    else:
        assert split.train.num_edges <= 4


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda s: s.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda s: s.encode("utf-16"),
    ],
)
def test_lightgcn_lists(tmp_path, encode):
    split = read(
        tmp_path, train_txt=encode("0 1 3 \n1\n\n2 0\n3 \n"), test_txt=encode("0 4\n1 2 3")
    )
    assert (pairs(split.train), split.train.shape) == (PAIRS, (4, 5))
    assert pairs(split.test) == [(0, 4), (1, 2), (1, 3)]
    summary = split.summary()
    assert (summary["untrained_users"], summary["untrained_users_in_test"]) == (2, 1)
    assert (summary["untrained_items"], summary["untrained_items_in_test"]) == (2, 2)


def test_lists_that_look_like_triples(tmp_path):
    assert pairs(read(tmp_path, train_txt="0 1 3\n1 0 2\n").train) == [
        (0, 1),
        (0, 3),
        (1, 0),
        (1, 2),
    ]


def test_selfrec_triples(tmp_path):
    split = read(tmp_path, train_txt="ann 007 1\nann 7 1\nbo 7 4.5\n", test_txt="bo 007 1\n")
    assert (split.user_ids, split.item_ids) == (["ann", "bo"], ["007", "7"])
    assert (pairs(split.train), pairs(split.test)) == ([(0, 0), (0, 1), (1, 1)], [(1, 0)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n1 1000000000000\n", "item ids that reach 1000000000000"),
        ("0 1\n1 -2\n", "line 2"),
        ("", "no interactions"),
    ],
)
def test_bad_lists(tmp_path, text, message):
    with asks(message):
        read(tmp_path, train_txt=text)


def test_one_file_by_itself(tmp_path):
    (tmp_path / "all.txt").write_text("0 1 3\n1\n2 0\n")
    (tmp_path / "all.pkl").write_bytes(pickle.dumps(MATRIX))
    for source in (tmp_path / "all.txt", tmp_path / "all.pkl", MATRIX):
        assert pairs(load_split(source).seen()) == PAIRS


def test_options_that_cannot_apply_are_refused(tmp_path):
    read(tmp_path, train_txt="0 1\n")
    with asks("--min-rating does not apply"):
        load_split(tmp_path, DataOptions(min_rating=3))


def test_validation_is_set_aside_and_recorded(tmp_path):
    split = read(
        tmp_path,
        train_txt="".join(f"{u} {' '.join(map(str, range(u, u + 10)))}\n" for u in range(20)),
    )
    held = split.with_validation(seed=1)
    assert (held.train.num_edges, held.valid.num_edges) == (190, 10)
    assert pairs(held.masked("test")) == pairs(split.train)
    assert held.protocol["validation"] == "5% of training edges, seed 1"
    assert (
        held.fingerprint()
        == split.with_validation(1).fingerprint()
        != split.with_validation(2).fingerprint()
    )


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server with one published split; gives the served file and the requests made."""
    served, requests = tmp_path / "host/owner/repo/abc/data/tiny/train.txt", []
    served.parent.mkdir(parents=True)
    served.write_text("hello\n")
    assert (
        published.blob_hash(b"hello\n") == "ce013625030ba8dba906f756967f9e9ca394464a"
    )  # git's own
    served.write_text("0 1 3\n2 0\n")
    blobs = {"data/tiny/train.txt": published.blob_hash(served.read_bytes())}
    monkeypatch.setitem(
        published.sources(), "tiny", {"repository": "owner/repo", "commit": "abc", "blobs": blobs}
    )

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "host")
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("DISEN_OPS_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DISEN_OPS_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served, requests
        server.shutdown()


def test_a_download_is_cached_and_a_spoiled_cache_is_mended(mirror, tmp_path):
    assert pairs(load_split("tiny").train) == pairs(load_split("tiny").train) == PAIRS
    assert mirror[1] == ["/owner/repo/abc/data/tiny/train.txt"]
    (tmp_path / "cache/tiny/tiny/train.txt").write_text("0 1\n")
    assert pairs(load_split("tiny").train) == PAIRS


def test_a_wrong_or_missing_download_is_not_kept(mirror, tmp_path):
    mirror[0].write_text("0 1\n")
    with asks("is not the published file"):
        load_split("tiny")
    mirror[0].unlink()
    with asks(r"cannot download .*404"):
        load_split("tiny")
    assert not (tmp_path / "cache").exists()


def test_a_misspelt_name():
    with asks("did you mean rlmrec-amazon"):
        load_split("rlmrec_amazom")


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        (
            "rlmrec_amazon",
            {"users": 11_000, "items": 9_332, "train": 120_464, "valid": 40_290, "test": 40_106},
        ),
        (
            "lightgcn_gowalla",
            {"users": 29_858, "items": 40_981, "train": 810_128, "valid": 0, "test": 217_242},
        ),
        ("sslrec_yelp", {"train": 182_357, "untrained_users": 538, "untrained_items": 332}),
    ],
)
def test_published_splits(real_data, folder, expected):
    assert load_split(real_data / folder).summary().items() >= expected.items()


def test_published_cdrib(real_data):
    data = load_domains(real_data / "cdrib/game_video")
    assert [(d.name, *d.train.shape) for d in data.domains] == [
        ("game", 25_025, 12_319),
        ("video", 19_457, 8_751),
    ]
    assert len(data.shared) == 2_179
    assert data.overlap().tolist() == [[user, user] for user in range(1_736)]
