"""The intermediate representations.

One expression `node`, made of an `op` and a `dtype`, serves every level: `graph` (whole tensors), `kernel` (formulas
over named axes) and `loops` (statements). `linear` and `size` hold index arithmetic, `combiner` what a reduction does,
and `order` the walk over a graph.
"""
