"""The one way from a graph to its results, for realising and `jit` alike:

    graph → (on a miss in the `cache`: compile, and `build`) → `executable` → plan → `launch` → bind the results

`settings` holds the ambient choices, with the user's `rules`; `overrides` changes them for a block. `observers` watch
launches, which is how a report is made, and an `origin` says where in the user's program an operation came from.
`search` looks for better opts, timing each in a `trial`, and `pins` keeps those that a user chose. `guest` computes on
another device than the data's, and `distributed` on several at once.
"""
