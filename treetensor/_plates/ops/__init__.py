"""Lifted calls: single torch functions, methods and operators on plated values."""
