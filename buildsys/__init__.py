"""Builds the native libraries, for setup.py. It is not installed."""
