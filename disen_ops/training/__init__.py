"""The training loop, the run folder, and training on several processes."""
