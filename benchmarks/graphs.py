"""The benchmarks' data: published splits from DISEN_OPS_DATA, else generated to the same sizes."""

import functools
import os
from pathlib import Path

import torch
import torch.nn.functional as F

from disen_ops import Graph
from disen_ops.data.cross_domain import read_cdrib
from disen_ops.data.ids import numbered
from disen_ops.data.research import read_research
from disen_ops.data.split import CrossSplit, Split
from disen_ops.data.synthetic import planted_graph, tastes

SIZES = {
    "lightgcn_gowalla": (29_858, 40_981, 810_128),
    "dccf_gowalla": (50_821, 57_440, 1_172_425),
    "rlmrec_amazon": (11_000, 9_332, 120_464),
    "generated_20m": (138_000, 27_000, 20_000_000),
    "game": (25_025, 12_319, 155_036),
    "video": (19_457, 8_751, 156_091),
}
SHAPES = {
    "small": (300, 500, 4_000),
    "uniform": (20_000, 30_000, 500_000),
    "hub": (1_000_000, 20_000, 200_000),
}
INTENTS = 16


def published(name):
    folder = Path(os.environ.get("DISEN_OPS_DATA", ""), name)
    return folder if "DISEN_OPS_DATA" in os.environ and folder.is_dir() else None


@functools.cache
def split(name):
    if folder := published(name):
        return read_research(folder)
    users, items, edges = SIZES[name]
    train, nothing = (
        planted_graph(tastes(users, INTENTS, 0), items, edges, INTENTS, 0),
        Graph.from_edges([], [], (users, items)),
    )
    return Split(name, train, nothing, nothing, numbered(users), numbered(items))


@functools.cache
def interactions(name):
    """A data set's training graph, or one of the sweep's shapes."""
    if name in SIZES:
        return split(name).train
    users, items, edges = SHAPES[name]
    generator = torch.Generator().manual_seed(0)
    rows, cols = (torch.randint(size, (edges,), generator=generator) for size in (users, items))
    if name == "hub":  # every user has item 0
        rows, cols = torch.cat([rows, torch.arange(users)]), F.pad(cols, (0, users))
    return Graph.from_edges(rows, cols, (users, items)).binary()


@functools.cache
def game_video():
    if folder := published("cdrib/game_video"):
        return read_cdrib(folder)
    return CrossSplit((split("game"), split("video")), torch.arange(1_736)[:, None].repeat(1, 2))
