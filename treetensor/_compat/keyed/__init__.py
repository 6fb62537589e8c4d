"""Random operators served from a key or a generator."""
