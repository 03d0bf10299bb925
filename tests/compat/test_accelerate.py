"""Unchanged code on our kernels: `accelerate` and the launcher."""

import importlib
import pickle
import sys
import textwrap
import threading

import pytest
import torch

from disen_ops import Graph
from disen_ops.compat import accelerate, presence, structure, torch_scatter, torch_sparse
from disen_ops.graph import csr
from tests.parity import variable

from .helpers import (
    dense,
    edges,
    launch,
    matrix_of,
    report_of_same_results,
    sped_up,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|invariant)", "ignore:.*torch.jit")

PRODUCTS = {
    "torch.sparse.mm": lambda a, b: torch.sparse.mm(a, b),
    "torch.spmm": lambda a, b: torch.spmm(a, b),
    "torch.mm": lambda a, b: a.mm(b),
    "torch.matmul": lambda a, b: torch.matmul(a, b),
    "sparse @ dense": lambda a, b: a @ b,
}
FORMS = {
    "repeats": lambda a: a,
    "coalesced": lambda a: a.coalesce(),
    "by column": lambda a: a.t().coalesce().t(),
    "scaled": lambda a: a * 2,
    "csr": lambda a: a.coalesce().to_sparse_csr(),
}


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("call", PRODUCTS)
def test_products_and_their_gradients(call, form, learned):
    (index, value), x = edges(), variable(5, 3)
    value.requires_grad_(learned)

    def run():
        out = PRODUCTS[call](FORMS[form](matrix_of(index, value)), x)
        return with_gradients(out, *(x, value)[: 1 + learned])

    label = {"torch.spmm": "torch.mm", "torch.matmul": "sparse @ dense"}.get(call, call)
    is_left = learned and form == "csr" and call != "torch.sparse.mm"
    assert (f"{label} (1 call)" in sped_up(report_of_same_results(run))) != is_left


@pytest.mark.parametrize("form", ["repeats", "by column"])
def test_coalesce_and_sums(form):
    index, value = edges()

    def run():
        found = []
        for call in (
            lambda a: a.coalesce(),
            *(lambda a, dim=dim: torch.sparse.sum(a, dim=dim) for dim in (0, 1, -1, -2)),
            lambda a: torch.sparse.sum(a.coalesce(), 1),
        ):
            out = call(FORMS[form](matrix_of(index, value)))
            found += [out.indices(), *with_gradients(out.values(), value, retain_graph=True)]
            found += with_gradients(out.to_dense(), value)
        return found

    report = sped_up(report_of_same_results(run))
    assert "torch.sparse.sum (5 calls)" in report
    assert "coalesce" in report


def test_a_vector_and_a_dense_left_side():
    (index, value), x, y = edges(), variable(5), variable(3, 7)

    def run():
        return [
            *with_gradients(matrix_of(index, value.detach()) @ x, x),
            *with_gradients(y @ matrix_of(index, value), y, value),
        ]

    assert "Sped up: sparse @ dense (2 calls)" in report_of_same_results(run)


@pytest.mark.parametrize("form", ["repeats", "csr"])
@pytest.mark.parametrize("call", ["torch.sparse.mm", "torch.spmm"])
def test_a_sparse_leaf_gets_the_gradient_that_torch_gives(call, form):
    leaf, x = FORMS[form](matrix_of(*edges())).detach().requires_grad_(), variable(5, 3)
    report = report_of_same_results(lambda: with_gradients(PRODUCTS[call](leaf, x), leaf, x))
    assert ("Sped up: nothing" in report) == (call == "torch.spmm")  # whose gradient is dense


def test_a_dense_source_keeps_its_gradient_off_the_pattern():
    source, x = dense(*edges(), 7, 5).detach().requires_grad_(), variable(5, 3)
    report_of_same_results(lambda: with_gradients(source.to_sparse() @ x, source))


def test_second_derivatives():
    (index, value), x = edges(), variable(5, 3)

    def run():
        out = torch.sparse.mm(matrix_of(index, value.detach()), x).square()
        return with_gradients(with_gradients(out, x, create_graph=True)[1], x)

    assert "Sped up: torch.sparse.mm" in report_of_same_results(run)
    assert torch.autograd.gradgradcheck(
        lambda v, y: torch_sparse.spmm(index, v, 7, 5, y), (value.double(), x.double())
    )


def test_the_rest_goes_to_torch():
    a, x = matrix_of(*edges()).detach().coalesce(), torch.randn(5, 3)

    def run():
        with torch.autocast("cpu"):
            plain = a.to_dense() @ x
        return [
            plain,
            a.double() @ x.double(),
            a.to_sparse_csc() @ x,
            a @ x[:, :0],
            torch.sparse.mm(a, a.t()),
            torch.sparse.mm(a.to_sparse_csr(), x, "amax"),
            torch.mm(a, x, out=torch.empty(7, 3)),
            torch.mm(a, mat2=x),
        ]

    assert "Sped up: nothing\nLeft as they were" in report_of_same_results(run)
    with accelerate(), pytest.raises(RuntimeError, match="addmm"):
        a @ x.T


@pytest.mark.parametrize("form", ["coalesced", "by column"])
def test_a_masked_subset_is_not_sorted(form, monkeypatch):
    a, x = FORMS[form](matrix_of(*edges()).detach()), variable(5, 3)
    passes, count = [], csr._transposed
    monkeypatch.setattr(csr, "_transposed", lambda *args: passes.append(1) or count(*args))
    monkeypatch.delattr(csr, "_sorted_pairs")
    keep = torch.arange(a._nnz()) % 3 > 0

    def run():
        subset = matrix_of(a._indices()[:, keep], a._values()[keep])
        return with_gradients(torch.spmm(subset, x) + torch.spmm(subset, x), x)

    report_of_same_results(run)
    assert len(passes) == 1  # the transpose, for both layers


def test_matrices_of_past_steps_are_not_kept():
    (index, value), x = edges(), torch.randn(5, 3)
    structure.clear_cache()
    with accelerate():
        whole = set()
        for kept in range(10, 20):
            matrix_of(index, value) @ x
            whole.add(structure._recent[0])
            matrix_of(index[:, :kept], value[:kept].detach()) @ x
        assert (len(whole), len(structure._recent)) == (1, 3)


def test_an_edited_matrix_is_never_stale():
    a, x = matrix_of(*edges()).detach(), torch.randn(5, 3)
    with accelerate():
        for part in (a._values(), a._indices()[0], a._indices()[1]):
            a @ x
            part.numpy()[:5] = 4
            torch.testing.assert_close(a @ x, a.to_dense() @ x)


def layer(a: torch.Tensor, x: torch.Tensor):
    return torch.sparse.mm(a, torch.mm(x, x.t()).matmul(x @ x.t()))


@pytest.mark.long
def test_torch_s_own_tools_still_work():
    a, x = matrix_of(*edges()).detach(), torch.randn(5, 3)
    expected = layer(a, x)
    with accelerate():
        torch.testing.assert_close(torch.jit.script(layer)(a, x), expected)
        torch.testing.assert_close(layer(Graph.from_torch(a), x), expected)
        compiled = torch.compile(
            lambda y: torch.mm(y, y.T) @ torch.matmul(y, y.T).mm(y), backend="eager", fullgraph=True
        )
        torch.testing.assert_close(compiled(x), (x @ x.T) @ ((x @ x.T) @ x))
        assert pickle.loads(pickle.dumps(torch.spmm)) is torch.spmm


@pytest.mark.long
def test_compiling_after_undo():
    def square(x):
        return torch.compile(lambda y: torch.matmul(y, y), backend="eager", fullgraph=True)(x)

    with accelerate():
        inside = square(torch.eye(2))
    torch.compiler.reset()
    assert torch.equal(square(torch.eye(2)), inside)


def test_undo_leaves_nothing_behind():
    def state():
        supplied = {"torch_sparse", "torch_scatter", "torch_scatter.utils"} & set(sys.modules)
        functions = torch.mm, torch.spmm, torch.sparse.mm, dict(vars(torch.Tensor))
        modes = torch.overrides._get_current_function_mode_stack()
        return functions, supplied, list(sys.meta_path), threading.active_count(), modes

    before, acceleration = state(), accelerate()
    assert accelerate() is acceleration
    imported = torch.spmm
    assert importlib.import_module("torch_sparse").spmm
    assert importlib.import_module("torch_scatter.utils").broadcast
    acceleration.undo()
    acceleration.undo()
    assert state() == before
    imported(matrix_of(*edges()), torch.ones(5, 1))
    assert "Sped up: nothing" in acceleration.report()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Puts a package of our own making where the real one would be."""

    def install(name, **files):
        (tmp_path / name).mkdir()
        for file, code in files.items():
            (tmp_path / name / f"{file}.py").write_text(textwrap.dedent(code))
        monkeypatch.syspath_prepend(tmp_path)

    def forget():
        for name in [n for n in sys.modules if n.startswith(("torch_sparse", "torch_scatter"))]:
            del sys.modules[name]

    forget()
    yield install
    forget()


def test_a_package_that_does_not_load_is_replaced(installed):
    installed("torch_sparse", __init__="raise OSError('undefined symbol')")
    installed("torch_scatter", __init__="import torch_scatter._missing")
    with accelerate():
        assert importlib.import_module("torch_sparse") is torch_sparse
        assert importlib.import_module("torch_scatter") is torch_scatter


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_real_package_keeps_its_calls(installed, is_imported):
    code = "def scatter_sum(*args, **kwargs): return 'theirs'\nsegment_csr = scatter_sum"
    installed("torch_scatter", __init__="from .scatter import *", scatter=code)
    if is_imported:
        importlib.import_module("torch_scatter")
    src, index = torch.ones(3, 2), torch.tensor([1, 0, 1])
    with accelerate():
        real = importlib.import_module("torch_scatter")
        assert real.scatter_sum(src, index, dim=0) == real.segment_csr() == "theirs"
    assert real.scatter_sum(src, index, dim=0) == "theirs"


SCRIPT = """
import multiprocessing, sys, time
import torch, torch_sparse
from torch_scatter.composite import scatter_softmax
import neighbour

if __name__ == "__main__":
    import torch_geometric.typing as pyg
    assert pyg.WITH_TORCH_SCATTER == ("disen_ops" not in scatter_softmax.__module__)
    child = multiprocessing.get_context("spawn").Process(target=int)
    child.start()
    child.join()
    print(sys.argv[1:], child.exitcode, torch.spmm(torch.eye(2).to_sparse(), torch.eye(2)).sum())
    time.sleep(0.3)
    sys.exit(3)
"""


@pytest.mark.long
def test_the_launcher(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    done = launch(tmp_path / "main.py", "-m", "--help", "--", "x")
    assert done.stdout == "['-m', '--help', '--', 'x'] 0 tensor(2.)\n", done.stderr
    assert done.returncode == 3
    assert "Sped up: torch.mm (1 call)" in done.stderr
    assert "main.py:14  time.sleep(0.3)" in done.stderr


@pytest.mark.long
def test_the_launcher_without_its_script():
    done = launch("missing.py")
    assert (done.returncode, done.stderr) == (2, "error: there is no script missing.py\n")


def adam_steps(kind, table, **options):
    table = torch.nn.Parameter(table.clone())
    optimizer = kind([table], lr=0.1, **options)
    for _ in range(3):
        optimizer.zero_grad()
        table.sin().square().sum().backward()
        optimizer.step()
    assert optimizer.state_dict()["param_groups"][0]["fused"] is options.get("fused")
    return [table.detach(), *optimizer.state[table].values()]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.3, "amsgrad": True, "maximize": True}])
def test_adam_is_fused(kind, options):
    table = torch.randn(9, 5)
    report = report_of_same_results(lambda: adam_steps(kind, table, **options))
    assert "Adam.step (3 calls)" in sped_up(report)


@pytest.mark.parametrize(
    ("form", "options"),
    [(torch.t, {}), (torch.Tensor.double, {}), (torch.clone, {"foreach": False})],
)
def test_adam_is_left_as_chosen(form, options):
    table = form(torch.randn(9, 5))
    report = report_of_same_results(lambda: adam_steps(torch.optim.Adam, table, **options))
    assert "Adam" not in sped_up(report)


def test_a_fused_step_still_spoils_an_older_graph():
    optimizer = torch.optim.Adam([table := torch.nn.Parameter(torch.randn(4))])
    loss = table.square().sum()
    loss.backward(retain_graph=True)
    with accelerate():
        optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.filterwarnings("error")
def test_indexing_by_a_long_mask():
    values, keep = variable(2, 30_000), torch.rand(30_000) < 0.5

    def run():
        with torch.inference_mode():
            inferred = (values[0] > 0).nonzero()
        others = keep[::2], keep[:9], keep.view(2, -1), keep.int(), keep & False
        return [
            *with_gradients(values[:, keep], values),
            *(values.detach()[:, keep], values.detach().T[keep], keep[keep & False]),
            torch.func.grad(lambda row: row[keep].square().sum())(values[0]),
            *(mask.nonzero() for mask in others),
            inferred,
        ]

    assert "indexing by a mask" in sped_up(report_of_same_results(run))
    with accelerate():
        keep.nonzero().resize_(40_000, 1)
    assert len(keep.resize_(40_000)) == 40_000


def test_the_mode_rests_while_there_is_nothing_to_speed_up():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])

    def is_watching_after(steps):
        for _ in range(steps):
            optimizer.step()
        return torch.overrides.has_torch_function((torch.ones(1),))

    with accelerate():
        for _ in range(2 * presence.WATCHED_STEPS):
            torch.eye(2).to_sparse() @ torch.eye(2)
            assert is_watching_after(1)
        assert not is_watching_after(presence.WATCHED_STEPS)
        assert is_watching_after(presence.RESTING_STEPS - presence.WATCHED_STEPS)


def test_a_gpu_s_index_is_not_read_again_until_it_is_edited(monkeypatch):
    def as_on_a_gpu(tensor, owner):
        return tensor.data_ptr(), tensor._version

    reads, matches = [], structure.Structure.matches
    monkeypatch.setattr(structure, "identity_of", as_on_a_gpu)
    monkeypatch.setattr(structure.Structure, "matches", lambda *a: reads.append(1) or matches(*a))
    structure.clear_cache()
    (index, value), x = edges(), torch.randn(5, 3)
    for _ in range(3):
        torch_sparse.spmm(index, value, 7, 5, x)
    assert not reads
    index[0, :5] = 6
    found = torch_sparse.spmm(index, value, 7, 5, x)
    torch.testing.assert_close(found, dense(index, value, 7, 5) @ x)
    index.data[0, :5] = 0
    with pytest.raises(RuntimeError, match="was edited"):
        torch_sparse.spmm(index, value, 7, 5, x)
