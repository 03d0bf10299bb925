"""Ranking metrics, for anything that scores items."""
