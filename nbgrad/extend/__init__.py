"""What users add to the compiler: their own rewrite `rules`, `backends`, and kernels written as `raw` source."""
