"""What users add to the compiler: rewrite `rules`, `backends`, and kernels written as `raw` source.

`signatures` reads a raw kernel's parameters, and `method` adds `Tensor.custom_kernel`.
"""
