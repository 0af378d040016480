"""Transformations of whole functions: `jit`, with its `guards`, and `vmap`.

`containers` takes their arguments apart, and puts their results together.
"""
