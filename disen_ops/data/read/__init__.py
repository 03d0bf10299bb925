"""From files and frames to interactions."""
