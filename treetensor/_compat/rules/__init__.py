"""Mended batching rules and derivatives, and the function modes that apply them."""
