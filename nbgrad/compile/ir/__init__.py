"""The intermediate representations, and the tools that every pass uses.

node, op, dtype     the one hash-consed expression that serves every level
graph               the Graph level: operations on whole tensors. `sharding` and `custom` add some of their own
kernel              the Kernel level: formulas over named axes. `combiner` says what a reduction does
loops               the Loops level: statements. `grid` and `matrix` describe a GPU's launches and tensor cores
linear, indices     index arithmetic: its canonical form, and its rewrite rules. `size` builds shapes on it
rewrite, log        the term rewriter, and the record of its steps
batching            what a new leading axis does to an operation
printing            each level as text
"""
