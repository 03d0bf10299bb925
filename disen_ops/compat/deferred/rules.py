"""Which calls are deferred, and which rule serves each call on a form.

A rule takes the call's arguments, with forms for the deferred tensors. It gives a form, and the
result stays deferred; or it gives the result. If it raises, the call is left to torch. To add a
rule, add a line here and a step to tests/compat/programs.py.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.compat.deferred import heads, rows
from disen_ops.compat.deferred import score_rules as scores
from disen_ops.compat.deferred.forms import Known
from disen_ops.compat.deferred.heads import Heads
from disen_ops.compat.deferred.rows import Joined, Products, Rows
from disen_ops.compat.deferred.scores import Blocks, Distances, Masked, Scores
from disen_ops.compat.setting import Rule

_MATRIX = Scores, Blocks
_MATMUL = "mm matmul __matmul__"
_MUL = "mul mul_ multiply __mul__ __rmul__ __imul__"
_DIV = "div div_ divide true_divide __truediv__ __itruediv__ __idiv__"
_POW = "pow pow_ __pow__ __ipow__"
_CAT = "cat concat concatenate"
_RESHAPE = "view reshape flatten"
_ACTIVATIONS = "relu relu_ leaky_relu leaky_relu_ elu gelu silu softplus tanh sigmoid neg square"

# The calls; whether a call's result is worth deferring; and its rule.
_STARTS: list[tuple[str, Callable[..., bool], Rule]] = [
    (_MATMUL, scores.is_large_product, scores.product),
    ("linear", scores.is_large_linear, scores.linear),
    ("einsum", scores.is_large_einsum, scores.einsum),
    ("cosine_similarity", scores.is_large_cosine, scores.cosines),
    ("pdist", scores.is_large_pdist, scores.distances),
    ("__getitem__", rows.is_large_index, rows.index),
    ("index_select", rows.is_large_selection, rows.selection),
    ("F.embedding", rows.is_large_embedding, rows.embedding),
]

# The form of the first deferred argument; the calls; and their rule.
_RULES: list[tuple[Any, str, Rule]] = [
    (_MATRIX, _MUL, scores.multiply),
    (_MATRIX, _DIV, scores.divide),
    (_MATRIX, "add add_ __add__ __radd__ __iadd__", scores.add),
    (_MATRIX, "sub sub_ subtract __sub__ __isub__", scores.subtract),
    (_MATRIX, "__rsub__", scores.subtract_from),
    (_MATRIX, "neg neg_ __neg__", scores.negate),
    (_MATRIX, "exp exp_", partial(scores.curve, torch.exp)),
    (_MATRIX, "sigmoid sigmoid_", partial(scores.curve, torch.sigmoid)),
    (_MATRIX, "square square_", partial(scores.curve, torch.square)),
    (_MATRIX, _POW, scores.power),
    (_MATRIX, "log_softmax", scores.log_softmax),
    (_MATRIX, "softmax", scores.softmax),
    (_MATRIX, _CAT, scores.concatenate),
    (_MATRIX, "sum", scores.total),
    (_MATRIX, "mean", scores.mean),
    (_MATRIX, "logsumexp", scores.logsumexp),
    (_MATRIX, "cross_entropy", scores.cross_entropy),
    (_MATRIX, "nll_loss", scores.nll_loss),
    (_MATRIX, "gather", scores.gather),
    (_MATRIX, "__getitem__", scores.index),
    (Scores, "T mT t transpose", scores.transpose),
    (Scores, "fill_diagonal_", scores.fill_diagonal),
    (Scores, "masked_fill masked_fill_", scores.masked_fill),
    (Scores, "diag", scores.diag),
    (Scores, "diagonal", scores.diagonal),
    ((Scores, Masked), _RESHAPE, scores.reshape),
    ((Scores, Masked), "__setitem__", scores.assign),
    ((Scores, Masked), "topk", scores.top),
    (Distances, f"{_POW} square", scores.square_distances),
    (Distances, _MUL, partial(scores.on_distances, scores.multiply)),
    (Distances, "neg __neg__", partial(scores.on_distances, scores.negate)),
    (Distances, "exp exp_", partial(scores.on_distances, partial(scores.curve, torch.exp))),
    (Distances, "sum", scores.total_of_pairs),
    (Distances, "mean", scores.mean_of_pairs),
    ((Rows, Products), _MUL, rows.multiply),
    ((Rows, Products), _DIV, rows.divide),
    (Rows, _CAT, rows.concatenate),
    (Rows, "normalize", rows.normalize),
    (Rows, "cosine_similarity", rows.cosines),
    (Rows, "index_add", rows.add_by_index),
    (Rows, "scatter_add", rows.add_by_scatter),
    ((Rows, Heads), "view reshape", heads.reshape),
    (Heads, _MUL, heads.multiply),
    (Heads, "einsum", heads.einsum),
    (Heads, "index_add", heads.add_by_index),
    (Products, "sum", rows.dots),
    (Joined, "linear", rows.linear_of_parts),
]

# The same, for rules that are also given the function that was called.
_RULES_OF_ANY_FUNCTION: list[tuple[Any, str, Rule]] = [
    (Known, "sum mean exp log neg add sub mul div clone __rsub__ __rtruediv__", scores.read),
    (Rows, _ACTIVATIONS, rows.each_row),
    (Rows, "norm sum softmax", rows.along_rows),
    (Rows, f"{_MATMUL} linear", rows.times_matrix),
]


def _spellings(names: str) -> list[Any]:
    """Each name as a function, a method and a property, as a mode sees them."""
    functions = []
    for name in names.split():
        homes = [F] if name.startswith("F.") else [torch, Tensor, F]
        for each in (getattr(home, name.removeprefix("F."), None) for home in homes):
            functions += [] if each is None else [each if callable(each) else each.__get__]
    return functions


STARTS: dict[Any, tuple[Callable[..., bool], Rule]] = {
    func: (is_large, rule) for names, is_large, rule in _STARTS for func in _spellings(names)
}
RULES: dict[tuple[type, Any], Rule] = {
    (form, func): partial(rule, func) if table is _RULES_OF_ANY_FUNCTION else rule
    for table in (_RULES, _RULES_OF_ANY_FUNCTION)
    for forms, names, rule in table
    for form in (forms if isinstance(forms, tuple) else [forms])
    for func in _spellings(names)
}
PRODUCTS = set(_spellings(f"{_MATMUL} linear einsum"))
RESHAPES = set(_spellings(_RESHAPE))

# For a sum of rows into a tensor: the call that sums them into zeros, and how to add that.
ACCUMULATIONS: dict[Any, tuple[Any, Any]] = {
    func: (getattr(torch, name), add)
    for name in ("index_add", "scatter_add")
    for suffix, add in (("", Tensor.add), ("_", Tensor.add_))
    for func in _spellings(name + suffix)
}
