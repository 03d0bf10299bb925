"""The training loop and the run folder, which know a model only through `Task`."""
