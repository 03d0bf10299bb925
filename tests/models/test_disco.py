import copy

import pytest
import torch
import torch.nn.functional as F

from disen_ops import Graph
from disen_ops.models import DisCo, DisCoConfig, DomainBatch

SIZES = (14, 9), (12, 11)
OVERLAP = torch.tensor([[0, 3], [1, 0], [4, 5], [7, 1], [9, 11]])


def make(**changes):
    graphs = [
        Graph.from_edges(torch.randint(u, (30,)), torch.randint(i, (30,)), (u, i)) for u, i in SIZES
    ]
    config = DisCoConfig(
        dim=12,
        intents=3,
        layers=2,
        dropout=0,
        decoder_noise=0,
        init_std=0.1,
        walk_temperature=0.7,
        orthogonality_weight=0.5,
        negative_slope=0.05,
    )
    model = DisCo(*graphs, OVERLAP, config.updated(changes))
    with torch.no_grad():
        for parameter in model.parameters():  # away from the special starting values
            parameter += 0.1 * torch.randn_like(parameter)
    batches = [
        DomainBatch(
            torch.randint(users, (4,)),
            torch.randint(items, (4, 3)),
            torch.randint(5, (3,)),
            torch.randint(items, (3, 3)),
            torch.randperm(users)[:6],
            torch.randperm(5)[:4],
        )
        for users, items in SIZES
    ]
    return model, graphs, batches


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


class Literal:
    """The paper's equations for one domain, with a loop for every sum."""

    def __init__(self, domain, graph, config):
        self.domain, self.config, self.users = domain, config, graph.shape[0]
        self.neighbours = [[] for _ in range(sum(graph.shape))]
        for user, item in zip(*(ids.tolist() for ids in graph.edges()), strict=True):
            self.neighbours[user].append(self.users + item)
            self.neighbours[self.users + item].append(user)
        self.z = self.encode(domain.encoder)
        self.z_hat = self.encode(domain.momentum_encoder).detach()

    def layer(self, z, w1, w2, slope):  # Eq. 1
        rows = []
        for u, around in enumerate(self.neighbours):
            total = z[u] @ w1
            for v in around:
                message = z[v] @ w1 + (z[v] * z[u]) @ w2
                total = total + message / (len(around) * len(self.neighbours[v])) ** 0.5
            rows.append(F.leaky_relu(total, slope))
        return torch.stack(rows)

    def encode(self, encoder):  # Eq. 2
        z = self.domain.embedding
        for layer in range(self.config.layers):
            z = self.layer(
                z, encoder.w1[layer][0], encoder.w2[layer][0], self.config.negative_slope
            )
        channels = zip(encoder.w1[-1], encoder.w2[-1], strict=True)
        return torch.stack([self.layer(z, w1, w2, 1) for w1, w2 in channels], dim=1)

    def walk(self, users, k):  # Eq. 3-4
        config, units = self.config, F.normalize(self.z_hat[users, k])
        r = torch.stack(
            [
                torch.stack([torch.exp(-(i - j).norm() / config.walk_temperature) for j in units])
                for i in units
            ]
        )
        power = identity = torch.eye(len(users), dtype=r.dtype)
        for _ in range(config.walk_steps if config.walk else 0):
            power = power @ (r / r.sum(dim=1, keepdim=True))
        return config.walk_alpha * identity + (1 - config.walk_alpha) * power

    def similarity(self, vector, users, k):  # Eq. 6 and 15
        terms = torch.stack(
            [torch.exp(cosine(vector, self.z_hat[j, k]) / self.config.temperature) for j in users]
        )
        return terms / terms.sum()

    def intra(self, users):  # Eq. 5
        terms = [
            -(self.walk(users, k)[i] * self.similarity(self.z[user, k], users, k).log()).sum()
            for i, user in enumerate(users)
            for k in range(self.config.intents)
        ]
        return torch.stack(terms).mean()

    def orthogonality(self, users):  # Eq. 7
        intents = range(self.config.intents)
        return sum(
            torch.stack(
                [
                    (cosine(z[u, k], z[u, m]) - int(k == m)).abs()
                    for u in users
                    for k in intents
                    for m in intents
                ]
            ).mean()
            for z in (self.z, self.z_hat)
        )

    def decode(self, z):  # Eq. 8
        if not self.config.decoder:
            return z
        g = self.domain.decoder
        return torch.stack(
            [(z[k] @ g.w1[k] + g.b1[k, 0]).relu() @ g.w2[k] + g.b2[k, 0] for k in range(len(z))]
        )

    def prior(self, z):  # Eq. 11
        if not self.config.learned_prior:
            return z.new_full((len(z),), 1 / len(z))
        pairs = zip(z, self.domain.prototypes, strict=True)
        terms = torch.stack(
            [torch.exp(cosine(*pair) / self.config.prior_temperature) for pair in pairs]
        )
        return terms / terms.sum()

    def inter(self, decoded, users):  # Eq. 9-10, through the bound of Eq. 13
        intents = range(self.config.intents)
        walk, total = sum(self.walk(users, k) for k in intents) / len(intents), 0
        for i, e in enumerate(decoded):
            prior = self.prior(e)
            likelihoods = torch.stack([self.similarity(e[k], users, k) for k in intents], dim=1)
            for j, likelihood in enumerate(likelihoods):
                q = (
                    prior * likelihood / (prior * likelihood).sum()
                ).detach()  # Eq. 12 and 14: the E-step
                divergence = (q * (q / prior).log()).sum()
                total = total - walk[i, j] * ((q * likelihood.log()).sum() - divergence)
        return total / len(decoded)

    def score(self, z, item):  # Eq. 16
        return len(z) * sum(
            p * (z[k] @ self.z[self.users + item, k]) for k, p in enumerate(self.prior(z))
        )

    def recommendation(self, users, items):  # Eq. 17-18
        total = 0
        for z, row in zip(users, items, strict=True):
            y = torch.stack([1 / (1 + torch.exp(-self.score(z, item))) for item in row])
            total = total - y[0].log() - (1 - y[1:]).log().mean()
        return total / len(users)


def literal_loss(model, graphs, batches):
    config, rec, intra, orth, inter = model.config, 0, 0, 0, 0
    sides = [
        Literal(domain, graph, config) for domain, graph in zip(model.domains, graphs, strict=True)
    ]
    for t, (target, batch) in enumerate(zip(sides, batches, strict=True)):
        decoded = torch.stack([target.decode(z) for z in sides[1 - t].z[OVERLAP[:, 1 - t]]])
        rec = rec + (1 - config.decoded_share) * target.recommendation(
            target.z[batch.users], batch.items
        )
        rec = rec + config.decoded_share * target.recommendation(
            decoded[batch.pairs], batch.pair_items
        )
        intra = intra + target.intra(batch.contrast_users)
        orth = orth + target.orthogonality(batch.contrast_users) * config.orthogonality
        inter = inter + target.inter(
            decoded[batch.contrast_pairs], OVERLAP[batch.contrast_pairs, t]
        )
    lam, beta, gamma = config.contrast_weight, config.inter_weight, config.orthogonality_weight
    return {  # Eq. 19
        "recommendation": (1 - lam) * rec,
        "intra": lam * (1 - beta) * intra,
        "orthogonality": lam * (1 - beta) * gamma * orth,
        "inter": lam * beta * inter,
    }


def outcome(model, terms):
    learned = {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(sum(terms.values()), [*learned.values()], materialize_grads=True)
    return {
        name: value.detach().cpu().double()
        for name, value in (terms | dict(zip(learned, grads, strict=True))).items()
    }


def assert_near(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).abs().max() <= 1e-4 * value.abs().max(), name


@pytest.mark.parametrize("switch", [None, "decoder", "learned_prior", "orthogonality", "walk"])
def test_matches_the_equations(device, switch):
    model, graphs, batches = make(**{switch: False} if switch else {})
    twin = copy.deepcopy(model).double()
    moved = [DomainBatch(*(ids.to(device) for ids in batch)) for batch in batches]
    found = outcome(model, model.to(device).loss(*moved))
    assert_near(found, outcome(twin, literal_loss(twin, graphs, batches)))


def test_the_decoder_has_noise_in_training_alone():
    model, _, batches = make(decoder=False, decoder_noise=0.5)
    z = 3 * torch.randn(2000, 3, 4)
    assert (model.a.decode(z) - z).std().item() == pytest.approx(1.5, rel=0.05)
    first, second = (model.loss(*batches) for _ in range(2))
    assert {name for name in first if first[name] != second[name]} == {"recommendation", "inter"}
    assert model.eval().a.decode(z).equal(z)


def test_cold_users_are_scored_from_the_decoder():
    model, graphs, _ = make(dropout=0.5)
    a, b = (
        Literal(domain, graph, model.config)
        for domain, graph in zip(model.domains, graphs, strict=True)
    )
    tables = model.embeddings()[1]
    torch.testing.assert_close(tables.decoded[13] @ tables.items[2], b.score(b.decode(a.z[13]), 2))
    torch.testing.assert_close(tables.users[6] @ tables.items[2], b.score(b.z[6], 2))


def test_the_momentum_encoder_trails():
    model, _, _ = make(momentum=0.75)
    before, online = model.a.momentum_encoder.w2[0].clone(), model.a.encoder.w2[0]
    model.after_step()
    torch.testing.assert_close(model.a.momentum_encoder.w2[0], 0.75 * before + 0.25 * online)


@pytest.mark.long
def test_compiles_whole():
    model, _, batches = make()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(outcome(model, compiled(*batches)), outcome(model, model(*batches)))


def test_under_autocast_and_checkpointing():
    model, _, batches = make()
    expected = outcome(model, model(*batches))
    assert_near(
        outcome(model, torch.utils.checkpoint.checkpoint(model, *batches, use_reentrant=False)),
        expected,
    )
    with torch.autocast("cpu", torch.bfloat16):
        terms = model(*batches)
    found = outcome(model, terms)
    torch.testing.assert_close(
        {n: found[n] for n in terms}, {n: expected[n] for n in terms}, rtol=0.02, atol=0
    )


@pytest.mark.parametrize("overlap", [torch.zeros(0, 2).long(), [[0, 12]], [[0, 1], [0, 2]], [0, 1]])
def test_bad_overlap(overlap):
    with pytest.raises(ValueError, match=r"DisCo: .*overlap"):
        DisCo(*make()[1], overlap)


@torch.no_grad()
def test_calibrating_sees_the_same_tables_and_keeps_none():
    model = make(objective="softmax")[0].eval()
    before, seen = model.embeddings()[0].items, []
    model.calibrate(lambda: seen.append(model.embeddings()[0].items) or 0.0)
    assert seen
    assert all(torch.equal(items, before) for items in seen)
    model.a.embedding += 1
    assert not torch.equal(model.embeddings()[0].items, before)
