"""What a jitted call costs in Python, for a model whose kernels take almost no time."""

import timeit

from nbgrad import Tensor, jit, nn


class Block:
    def __init__(self):
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)

    def __call__(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Model:
    def __init__(self, depth):
        self.blocks = [Block() for _ in range(depth)]

    def __call__(self, x):
        return x.sequential(self.blocks)


def microseconds(model):
    fast, x = jit(model), Tensor.ones(1, 4).contiguous().realize(*nn.state.get_parameters(model))
    fast(x)
    return min(timeit.repeat(lambda: fast(x), number=200, repeat=30)) / 200 * 1e6


def report(row):
    row("A jitted model of width 4", "Tensors", "µs a call, with its kernels")
    row("---", "--:", "--:")
    for depth in (1, 45, 450):
        model = Model(depth)
        row(f"{depth} deep", f"{len(nn.state.get_parameters(model)):,}", f"{microseconds(model):.0f}")
