"""The rivals: each op as its authors write it, and as fast as plain torch allows."""
