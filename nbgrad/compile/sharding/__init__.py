"""SPMD partitioning: turns a graph of whole tensors into the one graph that each of several devices runs.

`distribute` runs three passes, between algebra and fusion:

1. `rules` split a leading axis of devices off the inputs, and carry it to the outputs. `needs` tells them which parts
   of its operands a part of each operation reads, and `parts` builds their nodes.
2. `collectives` merges the communication that is left.
3. `binding` gives each device one position along the axis.

After fusion, `exchanges` places the collectives among the kernels. `ir.sharding` defines the terms.
"""
