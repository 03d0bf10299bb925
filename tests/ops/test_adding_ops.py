"""The recipe in docs/adding-ops.md, run as it is written."""

import re
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from disen_ops import Graph, backends
from disen_ops.backends import choice, kernels
from disen_ops.backends.selfcheck import outcome
from disen_ops.backends.torch.csr import Csr
from disen_ops.common.precision import full_precision
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks
from tests.parity import random_graph, variable

PAGE = Path(__file__).parents[2] / "docs/adding-ops.md"


@mock.patch.dict(kernels.ops)
@mock.patch.dict(kernels.device_types)
@mock.patch.object(choice, "override", None)
def test_an_op_without_kernels_works_everywhere(monkeypatch):
    names = {"Graph": Graph, "Tensor": torch.Tensor, "Csr": Csr, "Checks": Checks}
    names |= {"choice": choice, "kernels": kernels}
    names |= {"registry": registry, "full_precision": full_precision}
    names |= {"graph": random_graph("skewed", 30, 20), "variable": variable}
    blocks = re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for name, code in zip(("reference", "sparse", "op", "selfcheck"), blocks, strict=True):
        module = types.ModuleType(f"added_{name}")
        monkeypatch.setitem(sys.modules, module.__name__, module)  # the compiler imports it
        vars(module).update(names)
        exec(code, vars(module))
        names[name] = module
    op, sample = names["op"].edge_total, names["selfcheck"].sample
    assert backends.choices("cpu")["edge_total"] == "torch"
    for function in (op, torch.compile(op, fullgraph=True, backend="aot_eager")):
        expected = outcome(names["reference"].edge_total, sample)
        torch.testing.assert_close(outcome(function, sample), expected)
