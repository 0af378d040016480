"""The compiler: a pure function from a graph, a `Target` and `Options` to a schedule of kernels.

`pipeline` lists every pass in order; start there. `ir` defines the four levels, `printing` and `interpret` show and
run each of them, and `rewrite` applies the named `rules`. `simplifying` does algebra on a graph, `fusion` cuts it into
kernels, `recipes` choose their `opts`, `lower` turns them into loops, `render` spells those as source, and `memory`
plans the buffers between them.
"""
