"""Tensors whose values are computed late, or never, so that unchanged code reaches the fused ops.

A deferred tensor has two descriptions. Its tape holds torch's own calls, which autograd has seen
as usual: replaying them gives exactly what torch would have. Its form says what the values are in
terms of small tensors, and lets a rule reduce them with a fused op. Whatever has no rule replays.

    tensor.py, tape.py          the tensor, and torch's calls that wait
    scores.py, score_rules.py   a matrix of scores: its forms and their rules
    log_sums.py                 its rows' log-sums, on the fused ops
    rows.py, heads.py           a row for every edge: its forms and their rules
    rules.py, fusing.py         the table of rules, and how one is applied to a call
"""
