"""The record of what was compiled and run, and the checks and figures that come of it. `views` draws them.

`capture` makes a `report`, behind which a `record` watches launches. Launches of one executable from one place share a
`run`, which can be compiled and timed again. `kernels` describes each kernel launched, `origins` names things as the
user's program does, and `timing` sums up samples. `checking` compares kernels with the interpreter, by way of
`kernel_check`, `simulated_check` and `bisection`, and `roofline` measures what the device can do.
"""
