"""The controls beneath a view, made of core ipywidgets.

A `panel` owns its widgets and closes them all. `controls` is the panel of `%%kernel`, `stepper` of `%%rewrites`,
`tuner` of `%%tune`, and `pickers` has the two that are one choice each. They compile and time a captured graph again,
and never run the cell's Python. `foreground` tells a search when to wait.
"""
