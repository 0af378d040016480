"""Runs *raw source*: OpenCL, CUDA, WGSL or LLVM IR that a user wrote, and that may crash or write anywhere.

A `launch` is plain data that says what to run. `drivers` build and run one, `guarded` does that on copies of the
tensors with red zones around them, and `child` does that in another process, with a time limit. `routine` fits it all
into a schedule, and `diagnostics` puts a compiler's errors at the lines that caused them.
"""
