"""What the trainer, the command line and the report ask of a model. See docs/extending.md."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from disen_ops.data.batches import Batches
from disen_ops.data.problem import Data, graphs_of
from disen_ops.graph import Graph
from disen_ops.models.config import Config
from disen_ops.models.embeddings import Embeddings
from disen_ops.models.objectives import Objective
from disen_ops.nn import GraphHolder


class Model(nn.Module, abc.ABC):
    """A recommender that owns its training.

    It is built as `cls(*graphs, config)`. For one domain, `graphs` is the [users, items] training
    graph; for two, both graphs and the [n, 2] ids of the users who are in both.
    """

    config_class: ClassVar[type[Config]] = Config
    domain_count: ClassVar[int] = 1
    node_tables: ClassVar[tuple[str, ...]] = ()
    """The names of the parameters whose rows, one after another, are the users and then the items,
    domain by domain. They get the objective's starting values, and rows for new ids. Under
    torchrun, they let each rank hold only its own users."""
    contained: ClassVar[bool] = False

    def __init_subclass__(cls, contained: bool = False) -> None:
        """`contained` promises that the class draws only from `randomness.generator`, and that
        on a GPU its step waits for nothing and can be replayed. It is not inherited."""
        super().__init_subclass__()
        cls.contained = contained

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def from_data(cls, data: Data, config: Any) -> Self:
        """Override this to align features: row n has the id `data.user_ids[n]` or `item_ids[n]`."""
        return cls(*graphs_of(data), config)  # type: ignore[call-arg]

    @abc.abstractmethod
    def loss(self, *batch: Any, **_: Any) -> dict[str, Tensor]:
        """The terms to be added and minimised, by name."""

    @abc.abstractmethod
    def embeddings(self) -> Embeddings | Sequence[Embeddings]:
        """The tables that score; for two domains, those of each."""

    def forward(self, *batch: Any) -> dict[str, Tensor]:
        return self.loss(*batch)

    def batches(self, *graphs: Any, **_: Any) -> Batches:
        """By default the objective's; with none, batches of (users, positives, negatives)."""
        objective = self._objective() or Config.objective_on(self.config, graphs[0])
        return objective.batches(graphs[0])

    def _objective(self) -> Objective | None:
        return next((each for each in self.modules() if isinstance(each, Objective)), None)

    @classmethod
    def fitted(cls, *arguments: Any, **_: Any) -> Any:
        """From `(config, given, *graphs)`: the config of a new run, with the settings that are not
        among the names `given` suited to the data."""
        return arguments[0].suited(*arguments[1:])

    def start(self, *graphs: Any, **_: Any) -> None:
        """Sets starting values that take work. Called once, on the device, before training."""
        if (objective := self._objective()) and self.node_tables:
            objective.start([self.get_parameter(name) for name in self.node_tables], *graphs)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """As Adam takes them."""
        return [{"params": [p for p in self.parameters() if p.requires_grad]}]

    def after_step(self) -> None:
        """Called after each step of the optimiser."""

    def calibrate(self, score: Callable[[], float]) -> None:
        """May adjust buffers when training has ended. `score` validates the model as it is."""
        if objective := self._objective():
            objective.calibrate(score)

    def diagnostics(self, batches: Batches) -> dict[str, Any]:
        """Numbers, or dictionaries of numbers, for each epoch's record."""
        return {}

    @classmethod
    def peak_bytes(cls, *config_and_graphs: Any, **_: Any) -> float:
        """The memory that training takes, so that a job that cannot fit is refused."""
        return 0

    def intent_weights(self, user: int, side: int) -> Tensor:
        """p(intent | user), for the items of the domain at `side`."""
        raise ValueError("this model has no intents")

    def intents(self, side: int) -> tuple[dict[str, Tensor], Tensor] | None:
        """The prototypes [K, width] by kind, and how strongly each item leans to each: [I, K].

        The report lists the items that lean most. `run.intents()` does not need this.
        """
        return None

    def edge_masks(self, user: int) -> dict[int, dict[str, list[float]]]:
        """For each of a user's items, each mask's value by layer."""
        raise ValueError("this model has no edge masks")


def tables_of(model: Model) -> list[Embeddings]:
    """`embeddings()` for each domain, in float32. A plain pair of tables will do."""
    found: Any = model.embeddings()
    domains = [found] if model.domain_count == 1 else found
    tables = (vars(each).values() if isinstance(each, Embeddings) else each for each in domains)
    return [Embeddings(*(t.detach().float() for t in each if t is not None)) for each in tables]


def adjacency(interactions: Graph) -> GraphHolder:
    """The normalised graph of users and then items, in which every interaction counts as 1."""
    return GraphHolder(interactions.binary().bipartite().normalized("sym"))


def table_bytes(graph: Graph, dim: int, tables: float, edge_bytes: float, rows: int) -> float:
    """Of some float32 tables of all nodes, some more rows, and some bytes for each edge."""
    return 4.0 * dim * (tables * sum(graph.shape) + rows) + edge_bytes * graph.num_edges
