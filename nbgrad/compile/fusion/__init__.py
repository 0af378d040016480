"""Operator fusion: from a graph to kernels, so that values in between need not go to memory and back.

1. `stages` decides which nodes are computed once, as a stage, and which are recomputed wherever they are read.
2. `kernels` groups the stages into launches, and records why each result is stored.
3. `deduplication` makes one kernel of several that differ only in some numbers.
4. `formulas` writes each group as a `Kernel`.

The first two go by the estimates in `costs`. `unpacking` finds quantised weights, and `attribution` serves reports.
"""
