"""Trees: the registry of node types, and the functions that walk, pair and compute with them."""
