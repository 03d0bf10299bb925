"""Random programs of tensor calls, to be run with and without the launcher."""

import contextlib
import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

N, D, E = 80, 8, 200


class Doubled(torch.autograd.Function):
    """No mode sees the call of a custom function."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def in_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def as_data(x):
    holder = torch.zeros(1)
    holder.data = x
    return holder


def hook(x, call):
    """torch itself crashes on a view whose base was edited, unless its `grad_fn` is read first."""
    return x.grad_fn, x.register_hook(call)


def assigned(x, key, value):
    x[key] = value
    return x


# Each is an expression in the inputs, the latest large tensor `x`, and another, `y`.
SCORES = """
    a @ b.T; a.mm(a.t()); F.linear(a, b, v); torch.einsum('id,jd->ij', a, b); a[:60] @ b.T
    a.detach() @ b.detach().T; F.cosine_similarity(a[:, None], b[None], dim=-1)
"""
SCORE_STEPS = """
    x / 0.5; -2 * x; x * t; x / t; x + 1; 1 - x; x - v[:, None]; x * v; x + v; x + y; x * 0; -x
    x.exp(); x.exp(); x.exp_(); x.sigmoid(); x ** 2; x.T; x.transpose(0, 1); x.div_(2); x.add_(v)
    x.log_softmax(1); F.softmax(x, dim=0); x.fill_diagonal_(-3.0); x.masked_fill(eye, -2.0)
    torch.cat([v[:, None], x], 1); torch.cat([x, y], dim=-1); x[:, 2:]; x[5:]
    assigned(x, (labels, labels.flip(0)), -5.0); assigned(x, (slice(None), 0), -5.0)
    x.view(-1).view(x.shape)
    x / torch.outer(v, v).exp(); x / (x.sum(1, keepdim=True).abs() + 1); x.float().contiguous()
"""
SCORE_ENDS = """
    x.sum(1); x.sum(dim=0, keepdim=True); x.mean(); x.mean(-1); x.logsumexp(1).mean()
    x.exp().sum(1).log().sum(); x.logsumexp(1); x.logsumexp(0)
    x.diag(); x.diag(-2); x.diagonal().mean(); x[:, 1] * 2; x[labels, labels]; x[labels, -labels]
    x.gather(1, labels[:, None]); F.cross_entropy(x, labels); F.nll_loss(x, labels, reduction='sum')
    x.topk(3).values; x.sum(2); F.cross_entropy(x, labels + 1); x.logsumexp(1).mul_(2)
    (x * 1000).exp().sum(1).isinf()
"""
ROWS = "a[rows]; b.index_select(0, cols); F.embedding(cols, a); a.detach()[rows, :]; a[rows - 1]"
ROW_STEPS = """
    F.normalize(x); F.linear(x, w, w[0]); x @ w; F.relu(x, inplace=True); x.tanh(); x * 3; x / t
    x * weights[:, None]; x.mul_(w[0]); x * y; x * b[cols]; x.softmax(-1); torch.cat([x, y], 1)
"""
ROW_ENDS = """
    torch.einsum('ehd,ehd->eh', x.view(E, 2, -1), y.reshape([-1, 2, D // 2]))
    b.index_add(0, rows, torch.einsum('eh,ehd->ehd', a[cols, :2], x.view(E, 2, -1)).view(-1, D))
    x.sum(-1); (x * y).sum(1, keepdim=True); b.index_add(0, rows, x); F.cosine_similarity(x, y)
    torch.zeros(N, D).scatter_add_(0, cols[:, None].expand_as(x), x); x.norm(dim=1); x.sum(0)
    F.linear(x, w.view(-1, x.shape[1])[:1]); b.index_add(0, rows + 1, x); b.index_add_(0, rows, x)
"""
WITH_NO_RULE = """
    x.cos(); F.dropout(x, 0.5); F.dropout(x, 0.5, False); x + torch.rand_like(x); x.detach()
    x.clone(); Doubled.apply(x); in_thread(lambda: x * 2); pickle.loads(pickle.dumps(x))
    copy.deepcopy(x); torch.from_numpy(x.detach().numpy()); torch.tensor(x.tolist()); as_data(x)
    torch.tensor(np.asarray(x)); torch.nn.Parameter(x); x.requires_grad_(); x.t_(); x.data
    checkpoint(torch.sin, x, use_reentrant=False); torch.vmap(torch.sin)(x); x.double().float()
"""
EVENTS = """
    a.mul_(2); b.data.mul_(0.5); b.detach().numpy().fill(0.25); v.add_(1); t.mul_(2); w.mul_(2)
    weights.mul_(2); rows.copy_(cols); cols.numpy().sort(); x.diagonal().zero_(); y[0].mul_(2)
    x.data.mul_(2); y.mul_(2); x.retain_grad(); y.retain_grad(); hook(y, lambda g: g * 2)
    hook(x, seen.append); a.register_hook(seen.append); seen.append(torch.rand(2))
    seen.append(x.grad_fn is None); seen.append((x.stride(), x.is_leaf))
    seen.append(repr(y)[:7]); seen.append(isinstance(x, torch.Tensor))
"""
BACKWARD = """
    loss.backward(); loss.backward(); loss.backward(); loss.backward(); loss.backward(inputs=[y])
    (loss.backward(), loss.backward()); (loss.backward(retain_graph=True), loss.backward())
    seen.extend(torch.autograd.grad(loss, (x, y), allow_unused=True)); in_thread(loss.backward)
    torch.autograd.grad(loss, leaves[0], create_graph=True)[0].square().sum().backward()
"""
MODES = {
    "": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


def program(seed):
    """Lines of (mode, kind, expression)."""
    draw = random.Random(seed)

    def line(kind, table):
        choices = [each.strip() for row in table.strip().splitlines() for each in row.split(";")]
        # Inference mode does not track a subclass's views, so theirs need no gradient afterwards.
        odds = 40, 2, table not in (SCORE_STEPS, WITH_NO_RULE), 1
        return draw.choices(list(MODES), odds)[0], kind, draw.choice(choices)

    kinds = [(SCORES, SCORE_STEPS, SCORE_ENDS)] * 2 + [(ROWS, ROW_STEPS, ROW_ENDS)]
    starts, steps, ends = draw.choice(kinds)
    menu = [("large", t) for t in (starts, steps, WITH_NO_RULE)] + [("end", ends), ("", EVENTS)]
    middle = draw.choices(menu, (1, 8, 1, 2, 2), k=draw.randint(0, 5))
    after = [("", EVENTS)] * (draw.random() < 0.3)
    lines = [line(*each) for each in (("large", starts), *middle, ("end", ends), *after)]
    return [*lines, ("", *line("", BACKWARD)[1:])]


def run(lines):
    """All that the program can observe: values, gradients, errors and the random state."""
    torch.manual_seed(0)
    shapes = {"a": (N, D), "b": (N, D), "v": (N,), "w": (D, D), "weights": (E,), "t": ()}
    leaves = [(0.3 * torch.randn(shape)).requires_grad_() for shape in shapes.values()]
    names = globals() | {
        name: leaf + (name == "t") for name, leaf in zip(shapes, leaves, strict=True)
    }
    seen, large = [], []
    names |= {"rows": torch.randint(N, (E,)), "cols": torch.randint(N - 1, (E,)), "seen": seen}
    names |= {"labels": torch.arange(N), "eye": torch.eye(N).bool(), "leaves": leaves}
    names["loss"] = torch.zeros(())
    for mode, kind, expression in lines:
        try:
            with MODES[mode]():
                out = eval(expression, names)
        except Exception as error:
            seen.append(f"{expression}: {type(error).__name__}: {str(error)[:40]}")
            continue
        if kind == "large":
            large.append(out)
            names.update(x=out, y=large[-2:][0])
        elif kind == "end":
            seen.append(out)
            upstream = torch.arange(out.numel()).view(out.shape).cos()
            names["loss"] = names["loss"] + (out * upstream).sum()
    for each in (*leaves, *large):
        try:
            seen += [each.clone(), each.grad if each.is_leaf or each.retains_grad else None]
        except RuntimeError as error:  # a view from `no_grad` whose base was edited
            seen.append(str(error)[-40:])
    return [*seen, torch.get_rng_state()]


__all__ = ["F", "checkpoint", "copy", "np", "pickle", "program", "run"]  # the programs use these
