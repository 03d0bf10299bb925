"""The check of a GPU's kernels at its first use. The CPU stands in for the GPU."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import typer

import disen_ops
from disen_ops import backends, native
from disen_ops.backends import choice, kernels, proof, samples
from disen_ops.cli.doctor import doctor
from tests import emulation
from tests.conftest import using
from tests.parity import assert_parity

CPU = torch.device("cpu")
OPS = ["intent_attention", "propagate"]


@pytest.fixture(autouse=True)
def new_gpu(monkeypatch, tmp_path):
    """Its samples are all small, and its clock gives each back end the same time."""
    small = samples.all_samples
    for name in ("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    monkeypatch.setattr(choice, "override", None)
    monkeypatch.setattr(samples, "all_samples", lambda scale="small": small())
    monkeypatch.setattr(proof, "_known", {})
    monkeypatch.setattr(proof, "_ops", lambda device: OPS)
    monkeypatch.setattr(proof, "is_needed", lambda device: True)
    monkeypatch.setattr(proof, "_hardware", lambda device: ["a card", 13_000])
    with mock.patch.object(proof, "_milliseconds", return_value=1.0):
        yield


@pytest.fixture
def examinations():
    with mock.patch.object(proof, "examine", wraps=proof.examine) as spy:
        yield spy


def chosen():
    return [backends.choices(CPU)[op] for op in OPS]


def restart():
    proof._known.clear()


def planted(tmp_path, before="", after=""):
    """The emulated CUDA kernels, with statements around `propagate`'s forward pass."""
    csrc = shutil.copytree(emulation.CSRC, tmp_path / "csrc")
    file, head = csrc / "propagate/propagate_cuda.cu", "run(Context& context, const PropagateArgs&"
    source = file.read_text()
    assert source.count(head) == 1
    file.write_text(
        "#include <stdexcept>\n"
        + source.replace(head, head.replace("run", "sound"))
        + "namespace disen::gpu { void run(Context& context, const PropagateArgs& args) {"
        + f"{before}; sound(context, args); {after}; }} }}"
    )
    return using(emulation.load(csrc))


@pytest.mark.long
def test_the_emulated_kernels_all_pass(monkeypatch):
    monkeypatch.setattr(proof, "_ops", lambda device: list(kernels.ops))
    with using(emulation.load()):
        assert set(backends.choices(CPU).values()) == {"native"}


def test_every_kernel_of_the_library_is_an_op_or_a_pass_of_one():
    """So `doctor` has a row for each. The others only sort and search a graph's ids."""
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("disen::")}
    passes = {name.removeprefix("disen::").removesuffix("_backward") for name in names}
    on_ids = {"sorted_offsets", "transpose_edges", "sort_pairs", "edge_rows", "nth_absent"}
    assert passes - on_ids == set(backends.choices(CPU))


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ({"after": "args.out[40] += 0.01f"}, "wrong"),
        ({"before": 'throw std::runtime_error("no kernel image")'}, "cannot run"),
    ],
)
def test_a_faulty_kernel_is_not_used(tmp_path, capsys, fault, finding):
    with planted(tmp_path, **fault):
        with pytest.warns(
            RuntimeWarning, match=rf"torch back end on cpu for propagate \({finding}"
        ):
            assert_parity("propagate", "cpu", **samples.all_samples()["propagate"])
        assert chosen() == ["native", "torch"]
        with pytest.raises(ValueError, match="propagate: the native kernel failed its check"):
            backends.using({"propagate": "native"}, CPU)
        with pytest.raises(typer.Exit), pytest.warns(RuntimeWarning):
            doctor()
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("propag"))
    assert "torch" in row
    assert finding in row


@pytest.mark.parametrize(("ratio", "backend"), [(1.3, "native"), (2, "torch")])
def test_only_a_clear_loser_is_dropped(ratio, backend):
    proof._milliseconds.side_effect = [1, 1] * 3 + [ratio, 1] * 3
    assert chosen() == ["native", backend]
    with backends.using({"propagate": "native"}, CPU):  # a run that began on it may go on
        assert chosen() == ["native", "native"]


def test_the_verdicts_are_kept_for_this_card_and_library(monkeypatch, examinations):
    chosen(), restart(), chosen()
    assert examinations.call_count == 1
    monkeypatch.setattr(proof, "_hardware", lambda device: ["another card", 13_000])
    restart(), chosen()
    monkeypatch.setattr(native, "library_hash", "rebuilt")
    restart(), chosen()
    assert examinations.call_count == 3


@pytest.mark.parametrize("content", ["", "[]", '{"propagate": 3}'])
def test_a_damaged_cache_is_replaced(content):
    chosen(), restart()
    proof._cache_path(CPU).write_text(content)
    assert chosen() == ["native"] * 2
    assert list(json.loads(proof._cache_path(CPU).read_text())) == OPS


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert chosen() == ["native"] * 2


def test_a_lack_of_memory_is_not_remembered():
    proof._milliseconds.side_effect = torch.OutOfMemoryError
    assert chosen() == ["torch"] * 2
    proof._milliseconds.side_effect = None
    restart()
    assert chosen() == ["native"] * 2


def test_a_crash_is_remembered():
    crash = proof._milliseconds.side_effect = RuntimeError("an illegal memory access")
    with (
        mock.patch.object(proof, "_wait", side_effect=crash),
        pytest.raises(RuntimeError, match=r"intent_attention kernel crashed on cpu\. Start again"),
    ):
        chosen()
    proof._milliseconds.side_effect = None
    with pytest.warns(RuntimeWarning, match="intent_attention"):
        assert chosen() == ["torch", "native"]


def test_the_caller_s_modes_and_random_state_do_not_matter():
    x, prototypes = torch.randn(5, 3), torch.randn(3, 4)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        disen_ops.intent_attention(x, prototypes)
    assert [verdict.finding for verdict in proof._known[CPU].values()] == ["ok"] * 2
    assert torch.get_rng_state().equal(state)


def test_first_use_while_compiling():
    torch.compiler.reset()
    compiled = torch.compile(disen_ops.intent_attention, fullgraph=True, backend="eager")
    compiled(torch.randn(5, 3), torch.randn(3, 4))
    assert [verdict.finding for verdict in proof._known[CPU].values()] == ["ok"] * 2


def test_threads_share_one_check(examinations):
    proof._milliseconds.side_effect = lambda *_: time.sleep(0.01) or 1.0
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: chosen(), range(4))) == [["native"] * 2] * 4
    assert examinations.call_count == 1


def test_under_capture_torch_serves_unless_the_verdicts_are_stored(examinations):
    capturing = mock.patch.object(proof, "_is_capturing", return_value=True)
    with capturing:
        assert chosen() == ["torch"] * 2
    assert not examinations.called
    chosen(), restart()
    with capturing:
        assert chosen() == ["native"] * 2


def test_the_override_skips_the_check(monkeypatch, examinations):
    for name in ("native", "torch"):
        monkeypatch.setattr(choice, "override", name)
        assert chosen() == [name] * 2
    assert not examinations.called
