"""Where data, models and training meet. `disen_ops.fit` and `disen_ops.load` are in `fitting`."""
