"""Record torch's operators beneath all transforms, and replay them as one flat function.

`recorder` makes a `Record` of one run, `simplify` shortens it, and `program` turns it into Python.
"""
