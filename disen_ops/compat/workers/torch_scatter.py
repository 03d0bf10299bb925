"""Puts the real package or its stand-in in this module's place."""

from disen_ops.compat import imports

imports.take_over(__name__)
