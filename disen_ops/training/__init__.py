"""The training loop, what it is planned from, and training on several processes."""
