"""NumPy interpreters for each level. They define what a program means, and so what every pass must preserve.

`graph`, `kernel` and `loops` run one level each, on the arithmetic of `elementwise`; the last two keep their arrays in
`storage`. `sampling` computes only chosen elements of a graph, with the bounds from `errors` on how far a right answer
may lie from them. `tolerance` stands in where there is no such bound.
"""
