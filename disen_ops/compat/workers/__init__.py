"""A folder for a fork server's `sys.path`, which is all that it takes from its parent."""
