"""Whatever turns histories into scores: popularity, the item walk, and blends."""
