"""What the magics do: read the `flags`, run the `cell`, and hand its report to a view.

`presenting` says what each magic does with its report, by way of `showing`. `inputs` realises the random tensors that a
cell is given, and `session` keeps what outlasts a cell: its latest report and its widgets. `warmup` makes the first
cell quick.
"""
