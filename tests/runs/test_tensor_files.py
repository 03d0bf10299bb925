"""Our writer's files are the library's."""

import safetensors.torch
import torch

from disen_ops.graph import spread
from disen_ops.runs import tensor_files


def test_any_tensors_come_back_through_the_library(tmp_path, monkeypatch):
    monkeypatch.setattr(spread, "_BLOCK_BYTES", 40)
    table = torch.randn(7, 3)
    tensors = {
        "table": table,
        "the same": table,
        "strided": table.T,
        "column": table[:1, 1],
        "número": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.zeros(0, 4),
        "narrow": torch.zeros(4, 0),
        **{str(kind): table.to(kind) for kind in (torch.bool, torch.int16, torch.bfloat16)},
    }
    tensor_files.write(path := tmp_path / "all.safetensors", tensors, {"history": "[]"})
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors, rtol=0, atol=0)
    stored, metadata = tensor_files.listed(path)
    assert metadata == {"history": "[]"}
    assert stored["strided"][1:3].equal(table.T[1:3])
    assert spread.whole_of(stored["número"]) == 2.5
