"""Reading interactions, splitting them, and sampling batches."""
