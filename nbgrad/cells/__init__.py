"""What the magics do: read the `flags`, run the `cell`, and hand its report to a view.

`presenting` has a function for each magic, which displays through an `invocation`. `variants` reads the settings of
`%%compare`, and `sources` handles cells of raw source. `inputs` realises the random tensors that a cell is given,
`session` keeps each cell's report and widgets until it runs again, and `warmup` makes the first cell quick.
"""
