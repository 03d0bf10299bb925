"""Paper style: gather both ends of every edge, scatter-add, and keep whole logit matrices."""

import torch
import torch.nn.functional as F


def propagate(edges, weight, x):
    heads, tails = edges
    messages = weight.unsqueeze(-1) * x.index_select(0, tails)
    return torch.zeros_like(x).index_add(0, heads, messages)


def masked_propagate(edges, keys, x):
    heads = edges[0]
    ends = [F.normalize(keys.index_select(0, end)) for end in edges]
    mask = ((ends[0] * ends[1]).sum(dim=1) + 1) / 2
    total = mask.new_zeros(len(x)).index_add(0, heads, mask)
    return propagate(edges, mask / total.clamp(min=1e-6).index_select(0, heads), x)


def intent_aggregate(edges, weight, x, w1, w2, negative_slope=0.05):
    m = propagate(edges, weight, x)
    channels = [(x + m) @ a + (x * m) @ b for a, b in zip(w1, w2, strict=True)]
    return F.leaky_relu(torch.stack(channels, dim=1), negative_slope)


def edge_dot(edges, a, b):
    return (a.index_select(0, edges[0]) * b.index_select(0, edges[1])).sum(dim=-1)


def edge_sum(edges, values, rows):
    return values.new_zeros(rows, *values.shape[1:]).index_add(0, edges[0], values)


def edge_softmax(edges, scores, rows):
    places = edges[0][:, None].expand_as(scores)
    tops = scores.new_zeros(rows, scores.shape[1])
    tops.scatter_reduce_(0, places, scores.detach(), "amax", include_self=False)
    terms = (scores - tops.index_select(0, edges[0])).exp()
    return terms / edge_sum(edges, terms, rows).index_select(0, edges[0])


def intent_routing(edges, x, logits=None, hand_on=False, *, iterations=2):
    """x is [N, K, d]. The last update of the logits is made only to hand them on."""
    heads, tails = edges
    logits = x.new_ones(len(heads), x.shape[1]) if logits is None else logits
    neighbours = x.index_select(0, tails)
    keys = F.normalize(x, dim=-1).tanh().index_select(0, tails)
    for step in range(iterations):
        shares = logits.softmax(dim=1)
        degree = edge_sum(edges, shares, len(x))
        weight = shares / (degree.index_select(0, heads) * degree.index_select(0, tails)).sqrt()
        out = torch.zeros_like(x).index_add(0, heads, weight[..., None] * neighbours)
        if hand_on or step + 1 < iterations:
            logits = logits + (F.normalize(out, dim=-1).index_select(0, heads) * keys).sum(dim=-1)
    return out, logits


def softmax_loss(mean_of, groups, users, items, bias, *, temperature, user_weight):
    """`mean_of` averages a user's items, and `groups` pairs the users' ids with the items'."""
    users, items = F.normalize(users) / temperature, F.normalize(items)
    losses = -(users * mean_of(items)).sum(dim=1) - mean_of(bias[:, None])[:, 0]
    user_ids, item_ids = (torch.cat(ids) for ids in zip(*groups, strict=True))
    heights, widths = ([len(ids) for ids in side] for side in zip(*groups, strict=True))
    parts = zip(
        users.index_select(0, user_ids).split(heights),
        items.index_select(0, item_ids).split(widths),
        bias.index_select(0, item_ids).split(widths),
        strict=True,
    )
    sums = torch.cat([torch.addmm(b, u, i.T).logsumexp(dim=1) for u, i, b in parts])
    weight = user_weight.index_select(0, user_ids)
    return weight @ (sums + losses.index_select(0, user_ids)) / weight.sum()


def intent_attention(x, prototypes):
    return torch.softmax(x @ prototypes, dim=1) @ prototypes.T


def logsumexp_scores(a, b, temperature):
    return torch.exp(a @ b.T / temperature).sum(dim=1).log()


def info_nce(anchor, positive, *, temperature):
    anchor, positive = F.normalize(anchor), F.normalize(positive)
    agreement = torch.exp((anchor * positive).sum(dim=1) / temperature)
    return -torch.log(agreement / torch.exp(anchor @ positive.T / temperature).sum(dim=1)).mean()


def affinity_walk(z, *, steps, temperature, alpha):
    z = z.transpose(0, 1)
    distance = torch.cdist(z, z)
    identity = torch.eye(z.shape[1], device=z.device)
    affinity = torch.exp(-distance * (1 - identity) / temperature)  # cdist's diagonal is not 0
    transition = affinity / affinity.sum(dim=-1, keepdim=True)
    return alpha * identity + (1 - alpha) * torch.linalg.matrix_power(transition, steps)


def _log_similarity(queries, keys, temperature):
    queries, keys = (F.normalize(z, dim=-1).transpose(0, 1) for z in (queries, keys))
    return (queries @ keys.mT / temperature).log_softmax(dim=-1)


def intra_domain_loss(online, target, *, temperature, steps, affinity_temperature, alpha):
    units = F.normalize(target, dim=-1)
    walk = affinity_walk(units, steps=steps, temperature=affinity_temperature, alpha=alpha)
    return -(walk * _log_similarity(online, target, temperature)).sum(dim=-1).mean()


def inter_domain_loss(decoded, target, log_prior, walk, *, temperature):
    joint = log_prior.T[:, :, None] + _log_similarity(decoded, target, temperature)
    return -(walk * joint.logsumexp(dim=0)).sum(dim=-1).mean()


def topk(queries, items, k):
    return (queries @ items.T).topk(k)
