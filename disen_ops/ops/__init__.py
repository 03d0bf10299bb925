"""One file an op: its documentation, checks, shapes and gradients."""
