"""Trees: the registry of node types, and the functions that walk, cut, join and add them."""
