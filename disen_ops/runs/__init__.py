"""The run folder: its store, its formats, and the job that fills it."""

from disen_ops.common import forking

forking.allow()  # here, since a run may arrive by `fit`, by `load` or in a pickle
