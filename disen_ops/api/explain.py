"""What a trained model's intents and masks are."""

import torch
from torch import Tensor, nn

from disen_ops.models import DCCF, DisCo
from disen_ops.reference import unit


def _has_intents(model: nn.Module) -> bool:
    return isinstance(model, DisCo) or (isinstance(model, DCCF) and model.config.disentangle)


@torch.no_grad()
def intent_weights(model: nn.Module, side: int, user: int) -> Tensor:
    if not _has_intents(model):
        raise ValueError("this model has no intents")
    if isinstance(model, DCCF):
        layers = torch.stack([e[user] for e in model.encode()[0][:-1]])
        return (layers @ model.user_intent).softmax(dim=-1).cpu()
    assert isinstance(model, DisCo)
    target, source = model.domains[side], model.domains[1 - side]
    z = source.intents(torch.tensor([user], device=source.embedding.device))[0]
    return target.log_prior(target.decoder(z))[0].exp().cpu()


@torch.no_grad()
def edge_masks(model: nn.Module, user: int) -> dict[int, dict[str, list[float]]]:
    if not isinstance(model, DCCF):
        raise ValueError("only DCCF has edge masks")
    graph, views = model.adjacency.graph, model.encode()[1]
    nodes = graph.cols[graph.offsets[user] : graph.offsets[user + 1]]
    masks = {
        name: torch.stack(
            [(1 + unit(v[keys][nodes]) @ unit(v[keys][user])) / 2 for v in views], 1
        ).relu()
        for name, keys in (("local", "z"), ("intent", "r"))
        if f"h_{keys}" in views[0]
    }
    return {
        node - model.sizes[0]: {name: mask[place].tolist() for name, mask in masks.items()}
        for place, node in enumerate(nodes.tolist())
    }


@torch.no_grad()
def prototypes(
    model: nn.Module, side: int, items: Tensor
) -> tuple[dict[str, Tensor], Tensor] | None:
    """The prototypes [K, width] by kind, and how strongly each item leans to each intent."""
    if not _has_intents(model):
        return None
    if isinstance(model, DCCF):
        leaning = (model.encode()[0][-2][model.sizes[0] :] @ model.item_intent).softmax(dim=-1)
        return {"user intents": model.user_intent.T, "item intents": model.item_intent.T}, leaning
    assert isinstance(model, DisCo)
    centres = model.domains[side].prototypes
    return {"intents": centres}, (items.unflatten(1, centres.shape) * unit(centres)).sum(dim=-1)


def mean_average_distance(table: Tensor) -> float:
    """The mean cosine distance between distinct rows (MAD). Near 0, they are over-smoothed."""
    units, pairs = unit(table.double()), max(1, len(table) * (len(table) - 1))
    return 1 - (units.sum(dim=0).square().sum() - units.square().sum()).item() / pairs
