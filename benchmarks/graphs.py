"""The benchmarks' data: published splits from DISEN_OPS_DATA, else generated to the same sizes."""

import functools
import os
from pathlib import Path

import torch

from disen_ops import Graph
from disen_ops.data.cross_domain import read_cdrib
from disen_ops.data.research import read_research
from disen_ops.data.split import CrossSplit, Split, numbered
from disen_ops.data.synthetic import planted_graph, tastes

SIZES = {
    "lightgcn_gowalla": (29_858, 40_981, 810_128),
    "dccf_gowalla": (50_821, 57_440, 1_172_425),
    "game": (25_025, 12_319, 155_036),
    "video": (19_457, 8_751, 156_091),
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


def interactions(name):
    return split(name).train


@functools.cache
def game_video():
    if folder := published("cdrib/game_video"):
        return read_cdrib(folder)
    return CrossSplit((split("game"), split("video")), torch.arange(1_736)[:, None].repeat(1, 2))
