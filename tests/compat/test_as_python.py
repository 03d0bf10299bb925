"""A script does under the launcher what it does under `python`."""

import importlib
import importlib.util
import pickle
import runpy
import sys
import textwrap
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from disen_ops.compat import accelerate, torch_scatter, torch_sparse
from tests.parity import variable

from .helpers import edges, launch, matrix_of, report_of_same_results, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant", "ignore:.*nested tensors")
needs_stand_in = pytest.mark.skipif(
    importlib.util.find_spec("torch_sparse") is not None, reason="the real package is installed"
)


@pytest.fixture
def script(tmp_path):
    def write(code, name="main.py"):
        (tmp_path / name).write_text(textwrap.dedent(code))
        return tmp_path / name

    return write


@pytest.mark.parametrize("rows", [990, 1010, 200_000])
def test_adam_s_state_of_another_size_is_torch_s_error(rows):
    def optimizer(size):
        table = torch.nn.Parameter(torch.ones(size, 8))
        table.grad = torch.ones(size, 8)
        return torch.optim.Adam([table])

    stored, loaded = optimizer(1000), optimizer(rows)
    stored.step()
    loaded.load_state_dict(stored.state_dict())
    with accelerate(), pytest.raises(RuntimeError, match="must match the size"):
        loaded.step()


@pytest.mark.long
@pytest.mark.parametrize("function", [lambda x: x[x > 0], lambda x: (x > 0).nonzero()])
def test_compiling_a_long_mask(function):
    x = torch.randn(20_000)
    expected = function(x)
    for fullgraph in (False, True):
        torch.compiler.reset()
        with accelerate():
            found = torch.compile(function, backend="eager", fullgraph=fullgraph)(x)
        assert torch.equal(found, expected)


@pytest.mark.long
def test_the_script_s_classes_outlast_its_last_line(script, tmp_path):
    main = script("""
        import atexit, pickle, threading
        class Model: ...
        def save(name):
            with open(name, "wb") as file:
                pickle.dump(Model(), file)
        atexit.register(save, "at_exit")
        threading.Thread(target=lambda: (threading.main_thread().join(), save("late"))).start()
    """)
    done = launch(main, cwd=tmp_path)
    assert "Error" not in done.stderr
    assert all(b"Model" in (tmp_path / name).read_bytes() for name in ("at_exit", "late"))


MATMUL = torch.matmul


def test_an_override_knows_torch_s_functions():
    class Overriding(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.matmul:
                return "overridden"
            return super().__torch_function__(func, types, args, kwargs)

    with accelerate():
        assert torch.matmul(torch.eye(2).as_subclass(Overriding), torch.eye(2)) == "overridden"


def test_fx_knows_torch_s_functions():
    with accelerate():
        graph = torch.fx.symbolic_trace(lambda x: torch.matmul(x, x)).graph
        assert [node.target == torch.matmul for node in graph.nodes] == [False, True, False]
        assert pickle.loads(pickle.dumps(torch.matmul)) is MATMUL


@pytest.mark.parametrize("way", ["grad", "hook", "retain_grad", "another thread"])
def test_the_gradient_of_a_sparse_matrix_that_is_no_leaf(way):
    (index, value), x = edges(), variable(5, 3)

    def run():
        found, a = [], matrix_of(index, value)
        loss = torch.mm(a, x).sum()
        if way == "grad":
            return torch.autograd.grad(loss, (a, x))
        if way == "another thread":
            thread = threading.Thread(target=lambda: found.extend(torch.autograd.grad(loss, a)))
            thread.start()
            thread.join()
            return found
        a.register_hook(found.append) if way == "hook" else a.retain_grad()
        loss.backward()
        return found or [a.grad]

    report_of_same_results(run)


@needs_stand_in
@pytest.mark.parametrize(
    ("guard", "is_supplied"),
    [
        ("try:\n import torch_sparse\nexcept ImportError:\n torch_sparse = None", False),
        ("try:\n from fast import torch_sparse\nexcept (OSError, Exception):\n pass", False),
        ("import importlib.util as u\nif u.find_spec('torch_sparse'): import torch_sparse", False),
        ("try:\n import torch_sparse\nexcept ImportError:\n raise SystemExit('install it')", True),
        ("try:\n import torch_sparse\nexcept KeyboardInterrupt:\n pass", True),
        (
            "def f():\n import torch_sparse as s\n return s\ntry: torch_sparse = f()\nexcept: 0",
            True,
        ),
    ],
)
def test_a_guarded_import_takes_its_fallback(guard, is_supplied, script, tmp_path, monkeypatch):
    script("import torch_sparse", "fast.py")
    monkeypatch.syspath_prepend(tmp_path)
    with accelerate():
        names = runpy.run_path(str(script(guard)))
    sys.modules.pop("fast", None)
    assert (names.get("torch_sparse") is torch_sparse) == is_supplied


@pytest.mark.long
@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork server")
def test_a_fork_server_s_workers_have_the_stand_ins(script):
    """Before Python 3.14 the server imports only the modules that it is told to."""
    main = script("""
        import multiprocessing, torch, torch_sparse
        if __name__ == "__main__":
            multiprocessing.set_start_method("forkserver")
            print(*torch.utils.data.DataLoader([1, 2], num_workers=1))
    """)
    done = launch(main)
    assert done.stdout == "tensor([1]) tensor([2])\n", done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    "ending",
    [
        "sys.stderr = open('log', 'w'); sys.stderr.close()",
        pytest.param(
            "os.mkdir('work'); os.chdir('work'); time.sleep(0.1); os.rmdir('../work')",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="it refuses that"),
        ),
        "[t.join(5) or sys.exit(t.is_alive()) for t in threading.enumerate()[1:]]",
    ],
)
def test_the_report_does_not_change_the_exit_code(ending, script, tmp_path):
    done = launch(script(f"import os, sys, threading, time\n{ending}"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Sped up: nothing" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("target", [["-m", "tool"], ["tool"]])
def test_a_package_or_a_folder_runs_as_main(target, script, tmp_path):
    (tmp_path / "tool").mkdir()
    code = "import sys; print(sys.modules[__name__].__file__ == __file__, __name__, sys.argv[1:])"
    script(code, "tool/__main__.py")
    done = launch(*target, "x", cwd=tmp_path)
    assert done.stdout == "True __main__ ['x']\n", done.stderr


def test_a_row_pointer_gives_the_height():
    rowptr, col = torch.tensor([0, 1, 1, 1]), torch.tensor([2])
    matrix = torch_sparse.SparseTensor(rowptr=rowptr, col=col, sparse_sizes=(None, 4))
    assert matrix.sparse_sizes() == (3, 4)


def test_the_parts_of_a_stand_in_are_its_attributes():
    assert torch_scatter.utils.broadcast is torch_scatter.broadcast
    assert torch_sparse.tensor.SparseTensor is torch_sparse.SparseTensor


def test_the_mean_of_many_halves():
    ones = torch.ones(70_000, dtype=torch.float16)
    mean = torch_scatter.scatter_mean(ones, torch.zeros(70_000, dtype=torch.int64))
    assert (mean.tolist(), mean.dtype) == ([1], torch.float16)


def test_a_checkpoint_runs_its_block_the_same_way_twice():
    a, x = matrix_of(*edges()).detach(), variable(5, 3)
    report_of_same_results(
        lambda: with_gradients(checkpoint(lambda y: (a @ y).sin(), x, use_reentrant=False), x)
    )


def test_a_transformer_keeps_its_fast_path():
    def run():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        encoder = torch.nn.TransformerEncoder(layer, 1).eval()
        padding = torch.tensor([[False, False, True], [False, False, False]])
        with torch.no_grad():
            out = encoder(torch.randn(2, 3, 8), src_key_padding_mask=padding)
        return [out, torch.eye(2).to_sparse() @ torch.eye(2)]

    assert "Sped up: sparse @ dense" in report_of_same_results(run)
