"""`demo`: both models on generated data."""

import timeit
from typing import Any

import torch

import disen_ops
from disen_ops.graph import Graph

_INTENTS = 12


def demo() -> None:
    """Train both models on generated data with planted intents, and time the kernels."""
    from disen_ops.data.cross_domain import cold_start_split
    from disen_ops.data.synthetic import planted_split, tastes

    taste = tastes(2_000, _INTENTS, seed=0)
    films = planted_split("film", taste, 1_200, 40_000, _INTENTS, seed=1)
    books = planted_split("book", taste, 1_200, 30_000, _INTENTS, seed=2)
    print(f"Each generated user likes two of {_INTENTS} intents. An item's id shows its own.")

    print("\nDCCF: films for known users")
    trained = _train(films, dim=32, intents=32)
    for user in range(3):
        _show(trained, user, taste[user].tolist())

    print("\nDisCo: books for users known only by their films, and the reverse")
    domains = cold_start_split(films, books, seed=0)
    trained = _train(domains, dim=32)
    for user in domains.domains[1].test.degrees().nonzero()[:3, 0].tolist():
        _show(trained, user, taste[user].tolist())

    print("\nForward and backward, beside plain torch (disen_ops.reference)")
    _race(films.train.bipartite().normalized())
    print("Stronger rivals are in `pytest benchmarks --benchmark-only`.")


def _train(data: Any, **settings: Any) -> Any:
    from disen_ops.cli.display import TrainingDisplay, show_results

    display = TrainingDisplay(log=False)
    with display.shown():
        trained = disen_ops.fit(data, callback=display, **settings)
    show_results(trained.name, trained.metrics)
    return trained


def _show(trained: Any, user: int, liked: list[int]) -> None:
    items = [row.item for row in trained.recommend(f"user{user}", 4, using="model")]
    print(
        f"user{user} likes intents {liked[0]} and {liked[1]}; the model suggests {', '.join(items)}"
    )


def _race(graph: Graph) -> None:
    x, y = (torch.randn(graph.shape[0], 32, requires_grad=True) for _ in range(2))
    z = torch.randn(512, 4, 32, requires_grad=True)
    walk = {"steps": 4, "affinity_temperature": 0.2, "alpha": 0.5}
    calls: dict[str, Any] = {
        "propagate": lambda ops: ops.propagate(graph, x),
        "masked_propagate": lambda ops: ops.masked_propagate(graph, y, x),
        "info_nce": lambda ops: ops.info_nce(x, y, temperature=0.2),
        "intra_domain_loss": lambda ops: ops.intra_domain_loss(z, z, temperature=0.2, **walk),
    }

    def milliseconds(call: Any, ops: Any) -> float:
        return 1e3 * min(timeit.repeat(lambda: call(ops).sum().backward(), number=1, repeat=5))

    for name, call in calls.items():
        ours, plain = milliseconds(call, disen_ops), milliseconds(call, disen_ops.reference)
        print(f"  {name:18} {ours:6.1f} ms against {plain:6.1f} ms: {plain / ours:.1f}x faster")
