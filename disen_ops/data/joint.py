"""Two domains as one graph."""

import torch
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.graph.axes import SharedAxis
from disen_ops.graph.share import Share


def joint_graph(a: Graph, b: Graph, overlap: Tensor) -> tuple[Graph, list[Tensor]]:
    """One [users, items] graph in which a user of both domains is one node; and for each domain,
    the places of its users and then its items among that graph's users and then items."""
    (users_a, items_a), (users_b, items_b), overlap = a.shape, b.shape, overlap.to(a.device)
    is_own = torch.ones(users_b, dtype=torch.bool, device=a.device).index_fill_(0, overlap[:, 1], 0)
    moved = (is_own.cumsum(0) + users_a - 1).index_copy_(0, overlap[:, 1], overlap[:, 0])
    users, (rows_a, cols_a), (rows_b, cols_b) = (
        users_a + users_b - len(overlap),
        a.edges(),
        b.edges(),
    )
    graph = Graph.from_edges(
        torch.cat([rows_a, moved[rows_b]]),
        torch.cat([cols_a, cols_b + items_a]),
        (users, items_a + items_b),
        torch.cat([a.weight, b.weight]),
    )
    if isinstance(a, Share) and isinstance(b, Share):
        of_a, of_b = a.axes[0], b.axes[0].narrowed(is_own.cpu())
        places = torch.cat([of_a.own, of_b.own + of_a.users])
        rows = SharedAxis(places, of_a.users + of_b.users, 0)
        graph = Share.of(graph, rows, SharedAxis.of_items(items_a + items_b))
    nodes = torch.arange(sum(graph.shape), device=a.device)
    own, _, first, second = nodes.split([users_a, users - users_a, items_a, items_b])
    return graph, [torch.cat([own, first]), torch.cat([moved, second])]
