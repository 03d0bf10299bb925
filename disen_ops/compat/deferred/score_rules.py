"""The rules for scores. Each takes a call's arguments, with forms for its deferred tensors."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.compat import report, setting
from disen_ops.compat.deferred import forms
from disen_ops.compat.deferred.forms import Form, Known, as_operand, axis_of, is_number, require
from disen_ops.compat.deferred.scores import Blocks, Curve, Distances, Masked, Scores
from disen_ops.compat.deferred.tape import found, mapped
from disen_ops.graph import Graph
from disen_ops.ops.topk import topk

MAX_WIDTH = 256
"""Of the factors. With wider ones the products take the time, and a fused op repeats them."""
MAX_SQUARED_NORM = 16
"""Of a centred row. Distances between longer rows would lose digits as inner products."""

Matrix = Scores | Blocks


def is_large(rows: int, columns: int, width: int) -> bool:
    """Whether the matrix is large, and far larger than its factors."""
    least = max(forms.LEAST_VALUES, 4 * (rows + columns) * width)
    return rows * columns >= least and 0 < width <= MAX_WIDTH


def is_large_product(a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() == 2 and is_large(a.shape[0], b.shape[1], b.shape[0])


def is_large_linear(x: Tensor, weight: Tensor, bias: Any = None) -> bool:
    return x.dim() == weight.dim() == 2 and is_large(x.shape[0], *weight.shape)


def is_large_einsum(equation: str, *operands: Any) -> bool:
    tensors: list[Tensor] = found(Tensor, operands)
    are_flat = len(tensors) == 2 and tensors[0].dim() == tensors[1].dim() <= 2
    return are_flat and tensors[0].numel() * tensors[1].numel() >= forms.LEAST_VALUES


def is_large_cosine(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 0.0) -> bool:
    is_crossed = x1.dim() == 3 and dim in (2, -1) and x1.shape[:2] != x2.shape[:2]
    return is_crossed and x1.numel() * x2.numel() >= forms.LEAST_VALUES * x1.shape[2] ** 2


def is_large_pdist(x: Tensor, p: float = 2) -> bool:
    return p == 2 and x.dim() == 2 and is_large(x.shape[0], *x.shape)


def _scores(a: Tensor, b: Tensor) -> Scores:
    require(setting.is_dense(a) and setting.is_dense(b) and a.device == b.device)
    require(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[1] and is_large(len(a), *b.shape))
    return Scores(a, b)


def product(a: Tensor, b: Tensor) -> Scores:
    return _scores(a, b.T)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Scores:
    scores = _scores(x, weight)
    return scores if bias is None else scores.plus(as_operand(bias, scores.shape))


def einsum(equation: str, *operands: Any) -> Scores:
    """Any spelling of a matrix product, or of an outer product."""
    left, right, out = re.split(",|->", equation.replace(" ", ""))
    a, b = operands[0] if len(operands) == 1 else operands
    if out[0] not in left:
        a, b, left, right = b, a, right, left
    if (left, right) == tuple(out):
        return _scores(a[:, None], b[:, None])
    (shared,) = set(left) & set(right)
    require(left.replace(shared, "") + right.replace(shared, "") == out)
    return _scores(a if left[1] == shared else a.T, b if right[1] == shared else b.T)


def cosines(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Scores:
    """Of [B, 1, D] and [1, M, D], in either order."""
    a, b = (x1, x2) if x1.shape[1] == 1 else (x2, x1)
    a, b = (F.normalize(side, dim=-1, eps=eps) for side in (a.squeeze(1), b.squeeze(0)))
    return _scores(a, b)


def distances(x: Tensor, p: float = 2) -> Distances:
    require(setting.is_dense(x))
    return Distances(x)


def multiply(x: Any, y: Any) -> Matrix:
    matrix, other = (x, y) if isinstance(x, Matrix) else (y, x)
    return matrix.times(as_operand(other, matrix.shape))


def divide(matrix: Matrix, other: Any) -> Matrix:
    if isinstance(other, Scores):  # an outer product, as of the rows' norms
        require(other.is_bare and other.a.shape[1] == 1 and other.shape == matrix.shape)
        return matrix.times(1 / other.a).times(1 / other.b.T)
    return matrix.times(1 / as_operand(other, matrix.shape))


def add(x: Any, y: Any) -> Matrix:
    matrix, other = (x, y) if isinstance(x, Scores | Blocks) else (y, x)
    if not isinstance(other, Scores):
        return matrix.plus(as_operand(other, matrix.shape))
    assert isinstance(matrix, Scores)
    require(matrix.is_bare and other.is_bare)
    return _scores(torch.cat([matrix.a, other.a], dim=1), torch.cat([matrix.b, other.b], dim=1))


def negate(matrix: Matrix) -> Matrix:
    return matrix.times(-1.0)


def subtract(x: Any, y: Any) -> Matrix:
    return add(x, negate(y) if isinstance(y, Scores | Blocks) else -y)


def subtract_from(x: Any, y: Any) -> Matrix:
    return subtract(y, x)


def curve(function: Curve, matrix: Matrix) -> Matrix:
    return matrix.curved(function)


def power(matrix: Matrix, exponent: Any) -> Matrix:
    require(is_number(exponent) and exponent == 2)
    return matrix.curved(torch.square)


def transpose(scores: Scores, *dims: Any) -> Scores:
    require(not dims or {axis_of(dim) for dim in dims} == {0, 1})
    return scores.transposed()


def reshape(form: Form, *shape: Any) -> Form:
    """Rules wait until the tensor has its form's shape again."""
    require(not any(isinstance(size, torch.dtype) for size in shape))
    return form


def log_softmax(matrix: Any, dim: Any, _stacklevel: int = 3, dtype: None = None) -> Any:
    require(dtype is None)
    if axis_of(dim) == 0:
        return log_softmax(matrix.transposed(), 1).transposed()
    return matrix.plus(-matrix.logsumexps())


def softmax(*args: Any, **kwargs: Any) -> Any:
    return log_softmax(*args, **kwargs).curved(torch.exp)


def fill_diagonal(scores: Scores, fill_value: float) -> Scores:
    require(is_number(fill_value))
    return scores.with_diagonal(fill_value)


def masked_fill(scores: Scores, mask: Tensor, value: float) -> Scores:
    """With the identity for a mask. On a GPU, reading the mask would mean a wait."""
    require(mask.is_cpu and mask.dtype is torch.bool and mask.shape == scores.shape)
    require(mask.diagonal().all() and np.count_nonzero(np.from_dlpack(mask)) == len(mask))
    return fill_diagonal(scores, value)


def concatenate(tensors: Any, dim: Any = 0) -> Blocks:
    require(axis_of(dim) == 1)
    blocks: list[Scores] = []
    for part in tensors:
        if isinstance(part, Tensor):
            require(setting.is_dense(part) and part.shape[1:] == (1,))
            part = Scores(part, part.new_ones(1, 1))
        blocks += part.blocks if isinstance(part, Blocks) else [replace(part)]
    require(len({len(block.a) for block in blocks}) == 1)
    return Blocks(tuple(blocks))


def _reduced(matrix: Any, dim: Any, keepdim: bool, method: str) -> Tensor:
    is_by_row = axis_of(dim) == 1
    column: Tensor = getattr(matrix if is_by_row else matrix.transposed(), method)()
    return column[:, 0] if not keepdim else column if is_by_row else column.T


def total(matrix: Matrix, dim: Any = None, keepdim: bool = False) -> Tensor:
    return matrix.sums().sum() if dim is None else _reduced(matrix, dim, keepdim, "sums")


def mean(matrix: Matrix, dim: Any = None, keepdim: bool = False) -> Tensor:
    count = math.prod(matrix.shape) if dim is None else matrix.shape[axis_of(dim)]
    return total(matrix, dim, keepdim) / count


def logsumexp(matrix: Matrix, dim: Any, keepdim: bool = False) -> Tensor:
    if isinstance(dim, tuple | list) and sorted(map(axis_of, dim)) == [0, 1]:
        return matrix.logsumexps().logsumexp(dim, keepdim)
    return _reduced(matrix, dim, keepdim, "logsumexps")


def diag(scores: Scores, diagonal: int = 0) -> Tensor:
    first_row, first_column = max(-diagonal, 0), max(diagonal, 0)
    length = min(scores.shape[0] - first_row, scores.shape[1] - first_column)
    if (length, length) != scores.shape:
        scores = scores.rows(slice(first_row, first_row + length))
        scores = scores.columns(slice(first_column, first_column + length))
    return scores.on_diagonal()[:, 0]


def diagonal(scores: Scores, offset: int = 0) -> Known:
    return Known(diag(scores, offset))


def gather(matrix: Matrix, dim: Any, index: Tensor) -> Tensor:
    require(axis_of(dim) == 1 and index.dtype is torch.int64 and len(index) == matrix.shape[0])
    require(index.dim() == 2 and 16 * index.shape[1] <= matrix.shape[1])
    return matrix.at(index)


def _ids(value: Any, device: torch.device) -> Tensor:
    ids = value if isinstance(value, Tensor) else torch.from_numpy(np.asarray(value))
    require(ids.dim() == 1 and ids.dtype in (torch.int32, torch.int64))
    return ids.to(device, torch.int64, copy=True)


def _is_range(value: Any, length: int) -> bool:
    is_on_host = isinstance(value, np.ndarray | range | list) or value.is_cpu
    return is_on_host and np.array_equal(np.asarray(value), np.arange(length))


def index(matrix: Any, key: Any) -> Any:
    """Slices, a column, or pairs of a row and a column."""
    rows, columns = key if type(key) is tuple else (key, slice(None))
    if type(rows) is slice and type(columns) is slice:
        return matrix.rows(rows).columns(columns)
    device = getattr(matrix, "blocks", [matrix])[0].a.device
    height, width = matrix.shape
    if type(rows) is slice:
        require(rows == slice(None) and type(columns) is int)
        return Known(matrix.at(torch.full((height, 1), range(width)[columns], device=device))[:, 0])
    if not _is_range(rows, height):
        matrix = matrix.rows(_ids(rows, device))
    elif isinstance(matrix, Scores) and height <= width and _is_range(columns, height):
        return diag(matrix)
    columns = _ids(columns, device)
    require(len(columns) == matrix.shape[0] <= 4 * (height + width))
    return matrix.at(columns.where(columns >= 0, columns + width)[:, None])[:, 0]


def nll_loss(
    matrix: Matrix,
    target: Tensor,
    weight: None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    require(weight is size_average is reduce is None)
    require(target.dtype is torch.int64 and target.shape == matrix.shape[:1])
    counts = target != ignore_index
    losses = -matrix.at(target.where(counts, 0)[:, None])[:, 0].where(counts, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def cross_entropy(matrix: Matrix, *args: Any, label_smoothing: float = 0.0, **kwargs: Any) -> Any:
    require(label_smoothing == 0)
    return nll_loss(log_softmax(matrix, 1), *args, **kwargs)


def read(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A call that neither edits a known view nor gives another view of it."""
    require("out" not in kwargs)
    return func(*mapped(Known, lambda known: known.values, args), **kwargs)


def square_distances(pairs: Distances, exponent: Any = 2) -> Distances:
    require(pairs.squared is None and is_number(exponent) and exponent == 2)
    x = pairs.x - pairs.x.mean(dim=0).detach()
    norms = x.square().sum(dim=1, keepdim=True)
    require(not x.is_cpu or norms.max() <= MAX_SQUARED_NORM)
    return Distances(x, Scores(-2 * x, x).plus(norms).plus(norms.T))


def on_distances(rule: setting.Rule, pairs: Distances, *numbers: Any) -> Distances:
    require(pairs.squared is not None and all(map(is_number, numbers)))
    return Distances(pairs.x, rule(pairs.squared, *numbers))


def total_of_pairs(pairs: Distances) -> Tensor:
    assert pairs.squared is not None
    return total(pairs.squared.with_diagonal(0.0)) / 2


def mean_of_pairs(pairs: Distances) -> Tensor:
    return total_of_pairs(pairs) / pairs.shape[0]


def assign(form: Scores | Masked, key: Any, value: float) -> Form:
    """`scores[rows, columns] = number`, where `rows` may be `:` for a single column."""
    masked = form if isinstance(form, Masked) else Masked(form)
    if isinstance(key, Tensor):
        return masked_fill(form, key, value)  # type: ignore[arg-type]
    (rows, columns), (height, width) = key, form.shape
    require(type(key) is tuple and is_number(value) and masked.scores.a.is_cpu)
    if type(rows) is slice:
        require(type(columns) is int)
        rows = np.arange(height)[rows]
        columns = np.full_like(rows, columns)
    if isinstance(form, Scores) and _is_range(rows, height) and _is_range(columns, width):
        return fill_diagonal(form, value)
    rows, columns = (_ids(ids, torch.device("cpu")) for ids in (rows, columns))
    require(len(rows) == len(columns) and (math.isinf(value) or abs(value) < 3e38))
    require(((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)).all())
    return Masked(masked.scores, (*masked.fills, (rows, columns, value)))


def top(form: Scores | Masked, k: int, dim: Any = -1, largest: bool = True) -> Any:
    """On a CPU, where torch's own order of ties can be had by ranking those rows again."""
    masked = form if isinstance(form, Masked) else Masked(form)
    scores, fills = masked.scores, masked.fills
    require(axis_of(dim) == 1 and largest and 0 < 8 * k <= form.shape[1])
    is_rising = scores.curve is not torch.square and scores.factor == 1.0
    require(scores.a.is_cpu and is_rising and scores.diagonal is None)
    require(not (fills and torch.is_grad_enabled() and (scores.a + scores.b[:1]).requires_grad))
    exclude = None
    if fills:
        all_rows, all_columns, _ = zip(*fills, strict=True)
        exclude = Graph.from_edges(torch.cat(all_rows), torch.cat(all_columns), form.shape)
    products, ids = topk(scores.a, scores.b, k + 1, exclude)
    values = scores.finished(products)
    highest_fill = max((value for *_, value in fills), default=-math.inf)
    is_clear = (values.diff() < 0).all(dim=1) & (values[:, -1] > highest_fill) & (ids[:, -1] >= 0)
    values, ids, unclear = values[:, :k].clone(), ids[:, :k].clone(), (~is_clear).nonzero()[:, 0]
    if len(unclear):
        values[unclear], ids[unclear] = _in_full(masked, unclear).topk(k)
    report.note_fused("topk")
    return values, ids


def _in_full(masked: Masked, which: Tensor) -> Tensor:
    """Some rows' entries."""
    part = masked.scores.rows(which)
    entries = part.finished(part.a @ part.b.T)
    places = torch.full(masked.shape[:1], -1).index_put((which,), torch.arange(len(which)))
    for rows, columns, value in masked.fills:
        is_wanted = places[rows] >= 0
        entries[places[rows[is_wanted]], columns[is_wanted]] = value
    return entries
