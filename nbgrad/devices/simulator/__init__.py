"""`PYTHON`: a GPU that is simulated in NumPy, with every check on, and needs no driver.

`device` launches each phase through `threads`, which runs the lowered loops for many threads at once. `memory` holds
the arrays and finds the races, `warps` does matrix instructions, and `traffic` counts what each access would cost.
"""
