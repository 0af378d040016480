"""The `source` of a procedure. Renderers choose no loops or layouts. `dialects` has the one for each target.

`llvm` lays out functions and control flow, `llvm_values` spells the instructions between, and `amd` adapts them to a
GPU. `c_like` and `c_values` do the same for the C family, whose dialects are `c`, `opencl`, `cuda` and `wgsl`; `naming`
chooses which of its values get a name. `machine` and `nvrtc` take source on to machine code.
"""
