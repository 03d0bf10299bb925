"""A checkpoint in several files, one for each of torchrun's ranks.

The first is `checkpoint.safetensors`, which lacks only the other ranks' users. Beside each tensor
that has rows for users, `<name>@rows` says which rows of the whole tensor a file holds.
"""

import collections
import uuid
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from disen_ops.common.team import Team
from disen_ops.graph.spread import Holding, whole_of
from disen_ops.runs import migrations
from disen_ops.runs.run_folder import CHECKPOINT, RunFolder, opened
from disen_ops.runs.store import Snapshot
from disen_ops.training.checkpoints import State
from disen_ops.training.run import Record

_ROWS = "@rows"


def names_in(manifest: Mapping[str, Any]) -> list[str]:
    """The files of a run's checkpoint, if it has one."""
    return [name for name in manifest if name == CHECKPOINT or migrations.SHARD.fullmatch(name)]


def read(run: Snapshot, wanted: Mapping[str, Tensor] | None = None) -> tuple[State, list[Record]]:
    """The checkpoint, however many ranks wrote it, with only the `wanted` rows of some tensors."""
    state, wanted = {}, wanted or {}
    pieces: dict[str, list[tuple[Tensor, Tensor]]] = collections.defaultdict(list)
    for name in sorted(names_in(run.manifest), key=CHECKPOINT.__eq__):  # which has the history
        with opened(run, name) as (tensors, history):
            keys = [key for key in tensors if key.endswith(_ROWS)]
            listed = {key: whole_of(tensors.pop(key)) for key in keys}
            for key, stored in tensors.items():
                if key + _ROWS not in listed and key not in wanted:
                    state[key] = whole_of(stored)
                    continue
                rows = listed.get(key + _ROWS, torch.arange(stored.shape[0]))
                kept = torch.isin(rows, wanted.get(key, rows)).nonzero()[:, 0]
                pieces[key].append((rows[kept], Holding(kept, len(rows)).taken(stored)))
    for key in list(pieces):
        rows, values = map(torch.cat, zip(*pieces.pop(key), strict=True))
        state[key] = values[rows.argsort()]
    return state, history


def stage(
    folder: RunFolder | None,
    state: State,
    history: list[Record],
    rows: Mapping[str, tuple[Tensor, Tensor]],
) -> None:
    """Called by all ranks. The first has the `folder`, and is then to commit it.

    Args:
        rows: for some tensors, the rows' places in the whole, and which of them are users'.
    """
    rank, shard = dist.get_rank(), dict(state) if folder else {}
    for key in rows.keys() & state.keys():
        places, is_own = rows[key]
        kept = slice(None) if folder else is_own
        shard |= {key: state[key][kept].cpu(), key + _ROWS: places[kept]}
    reached, checksum = _reached(folder), None
    if folder:
        folder.stage_history(CHECKPOINT, shard, history)
    elif reached:
        reached.stage_tensors(_name(rank), shard)
        checksum = reached.staged[_name(rank)]
    for other, theirs in list(enumerate(Team.of_job().gathered(checksum)))[1:]:
        if folder and theirs:
            folder.staged[_name(other)] = theirs
        elif folder:  # that rank's machine cannot reach the folder
            received: list[State] = [{}]
            dist.recv_object_list(received, other)
            folder.stage_tensors(_name(other), received[0])
        elif other == rank and not theirs:
            dist.send_object_list([shard], 0)


def _name(rank: int) -> str:
    return f"checkpoint-{rank}.safetensors"


def _reached(folder: RunFolder | None) -> RunFolder | None:
    """The first rank's folder, if this rank sees the very same one and not a copy."""
    sign: Any = folder and (folder.path.absolute(), folder.marked(uuid.uuid4().hex).absolute())
    path, mark = Team.of_job().gathered(sign)[0]
    return RunFolder(path) if mark.exists() else None
