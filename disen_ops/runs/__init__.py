"""The run folder: its store, its formats, and the job that fills it."""
