"""Winograd's minimal filtering: a 3×3 convolution in 36 multiplications for each 4×4 tile of results, and not 144.

A convolution is a product of polynomials. So evaluate both at a few points, multiply the values, and interpolate:

    V = Bᵀ d B        each 6×6 patch d of the image, in each channel
    U = G g Gᵀ        each filter g
    M = Σ V·U         over the channels: 36 matmuls, which are nearly all of the work
    Y = Aᵀ M A        each 4×4 tile of the result

That is F(4×4, 3×3), in the notation of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
F(2×2, 3×3) saves less, but wastes less of a small image and has smaller U. Each transform is two passes of additions,
down the columns and then along the rows, written as ordinary graph operations on images whose channels are last.

The transforms mix a whole patch, so one infinity would spoil results that do not depend on it. Where a row of tiles is
not finite, or is so large that it might overflow, its results are those of the direct sum instead.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from nbgrad.compile.ir.combiner import SUM
from nbgrad.compile.ir.dtype import INT32
from nbgrad.compile.ir.graph import Contraction, Fallback, Reduction, Stacking, Strided, Window
from nbgrad.compile.ir.node import Node, constant
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import Size, ceiling_division, largest
from nbgrad.compile.layouts.movement import expand, permute, reshape, staged, stored

#: For each side of a tile, the points are 0, ±p for each of these, and infinity. The usual 1 and 2 round worse.
_PAIRS = {2: (1.0,), 4: (0.625, 1.5)}
TILES = tuple(_PAIRS)

Pairs = tuple[float, ...]
Transform = Callable[[list[Node]], list[Node]]


def _add(terms: Sequence[Node]) -> Node:
    return reduce(operator.add, terms)


def _transform_patch(pairs: Pairs, d: list[Node]) -> list[Node]:
    """Bᵀ d. The row for each point has the coefficients of the polynomial whose roots are all of the other points."""

    def with_roots(roots: Sequence[float]) -> list[Node]:
        values = d
        for root in roots:
            values = [earlier * -(root**2) + later for earlier, later in zip(values, values[2:], strict=False)]
        return values

    first, last = with_roots(pairs)
    middle = []
    for point in pairs:
        _, odd, even, _ = with_roots([other for other in pairs if other != point])
        middle += [odd * point + even, odd * -point + even]
    return [first, *middle, last]


def _evaluate(pairs: Pairs, g: list[Node], scale: int = 1) -> list[Node]:
    """G g: the polynomial with these coefficients at each point, over the product of its distances from the others."""
    points = [0.0, *(signed for point in pairs for signed in (point, -point))]
    values = [g[0]]
    for point in pairs:
        even, odd = (_add([g[n] * point**n for n in range(parity, len(g), 2)]) for parity in (0, 1))
        values += [even + odd, even - odd]
    scales = [scale / math.prod(point - other for other in points if other != point) for point in points]
    return [*map(operator.mul, values, scales), g[-1] * scale]


def _interpolate(pairs: Pairs, count: int, m: list[Node]) -> list[Node]:
    """Aᵀ m: result n sums each point's product times that point to the power n."""
    first, *middle, last = m
    folded = [(plus + minus, plus - minus) for plus, minus in zip(middle[::2], middle[1::2], strict=True)]
    ends = {0: [first], count - 1: [last]}
    return [
        _add([*ends.get(n, []), *(both[n % 2] * point**n for point, both in zip(pairs, folded, strict=True))])
        for n in range(count)
    ]


def _along(x: Node, axis: int, transform: Transform, to: int) -> Node:
    """Apply a transform to the elements along one axis. Its results lie along the axis `to`."""
    rank, rest, count = len(x.shape), (*x.shape[:axis], *x.shape[axis + 1 :]), largest(x.shape[axis])
    starts = [tuple(at if other == axis else 0 for other in range(rank)) for at in range(count)]
    parts = [Node(Op.SLICE, x.dtype, (x,), Strided(at, (1,) * rank), (*rest[:axis], 1, *rest[axis:])) for at in starts]
    results = transform([reshape(part, *rest[:to], 1, *rest[to:]) for part in parts])
    return Node(Op.CONCATENATE, x.dtype, tuple(results), Stacking(to), (*rest[:to], len(results), *rest[to:]))


def _windows(x: Node, axis: int, size: int, step: int) -> Node:
    count = (x.shape[axis] - size) // step + 1
    return Node(Op.WINDOW, x.dtype, (x,), Window(axis, step, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :], size))


def _padded(image: Node, before: Sequence[int], lengths: Sequence[Size]) -> Node:
    n, _, _, channels = image.shape
    return Node(Op.PAD, image.dtype, (image, constant(0, image.dtype)), (0, *before, 0), (n, *lengths, channels))


def _cropped(x: Node, *shape: Size) -> Node:
    return Node(Op.SLICE, x.dtype, (x,), Strided((0,) * len(shape), (1,) * len(shape)), shape)


def _sum(kind: type[Reduction], terms: Node, kept: int) -> Node:
    return Node(Op.REDUCE, terms.dtype, (terms,), kind(SUM, tuple(range(kept, len(terms.shape)))), terms.shape[:kept])


def _product(a: Node, b: Node) -> Node:
    shape = [theirs if ours == 1 else ours for ours, theirs in zip(a.shape, b.shape, strict=True)]
    return expand(a, *shape) * expand(b, *shape)


def _strips(padded: Node, size: int, step: int) -> Node:
    """An image [n, y, x, c] as its rows of tiles, [n·rows, x, c, size]."""
    strips = _windows(padded, 1, size, step)
    return reshape(strips, strips.shape[0] * strips.shape[1], *strips.shape[2:])


def _is_unsafe(values: Node, kept: int) -> Node:
    """Whether any value along the later axes is not finite, or is so large that its square is not."""
    return ~(_sum(Reduction, values * values, kept) < math.inf)


def _or_direct(result: Node, is_unsafe: Node, terms: Node) -> Node:
    """`result`, but the sum of these terms wherever it is unsafe."""
    return is_unsafe.where(_sum(Fallback, terms, len(result.shape)), result)


def _patches(padded: Node, height: Size, width: Size) -> Node:
    """Each 3×3 window of an image, as [n, y, x, ky, kx, c]."""
    image = _cropped(padded, padded.shape[0], height + 2, width + 2, padded.shape[3])
    return permute(_windows(_windows(image, 1, 3, 1), 2, 3, 1), 0, 1, 2, 4, 5, 3)


def convolution(
    image: Node, weight: Node, before: Sequence[int], counts: Sequence[Size], tile: int, panel: int
) -> Node:
    """The convolution of an image [n, y, x, c] with a weight [f, c, 3, 3], as [n, *counts, f]."""
    pairs, side, (height, width) = _PAIRS[tile], tile + 2, counts
    (n, _, _, c), f = image.shape, weight.shape[0]
    rows, columns = (ceiling_division(count, tile) for count in counts)
    padded = _padded(image, before, (rows * tile + 2, columns * tile + 2))

    transform = partial(_transform_patch, pairs)
    down = _along(_strips(padded, side, tile), 3, transform, to=1)  # [n·rows, a, x, c]
    v = _along(permute(_windows(down, 2, side, tile), 0, 2, 1, 3, 4), 4, transform, to=3)  # [n·rows, columns, a, b, c]
    panels, evaluate = permute(reshape(weight, f // panel, panel, c, 3, 3), 3, 4, 0, 2, 1), partial(_evaluate, pairs)
    u = stored(_along(_along(panels, 0, evaluate, to=0), 1, evaluate, to=1))  # [a, b, f // panel, c, panel]
    u = reshape(permute(u, 0, 1, 2, 4, 3), side, side, 1, 1, f, c)
    v = reshape(permute(v, 2, 3, 0, 1, 4), side, side, n * rows, columns, 1, c)
    m = _sum(Contraction, _product(v, u), kept=5)

    interpolate = partial(_interpolate, pairs, tile)
    down = _along(permute(m, 2, 0, 3, 1, 4), 1, interpolate, to=1)  # [n·rows, i, columns, b, f]
    whole = reshape(_along(down, 3, interpolate, to=3), n, rows * tile, columns * tile, f)
    is_unsafe = reshape(expand(reshape(_is_unsafe(down, 1), n, rows, 1), n, rows, tile), n, rows * tile, 1, 1)
    result, is_unsafe = (_cropped(x, n, height, width, f) for x in (whole, expand(is_unsafe, *whole.shape)))
    patches = reshape(_patches(padded, height, width), n, height, width, 1, 3, 3, c)
    taps = reshape(permute(weight, 0, 2, 3, 1), 1, 1, 1, f, 3, 3, c)
    return _or_direct(result, is_unsafe, _product(patches, taps))


def integer_convolution(
    image: Node, weight: Node, before: Sequence[int], counts: Sequence[Size], panel: int, depth: int
) -> Node:
    """`convolution` of int16s that came from bytes, in int32, for an instruction that sums `depth` products in a lane.

    F(2×2, 3×3) divides only by 2, in G. With 2G in its place every step is exact, and gives four times the result.
    """
    (n, _, _, c), f, pairs = image.shape, weight.shape[0], _PAIRS[2]
    rows, columns = (ceiling_division(count, 2) for count in counts)
    padded, transform = _padded(image, before, (rows * 2 + 2, columns * 2 + 2)), partial(_transform_patch, pairs)
    down = _along(_strips(padded, 4, 2), 3, transform, to=1)  # [n·rows, a, x, c]
    v = _along(_windows(down, 2, 4, 2), 4, transform, to=2)  # [n·rows, a, b, columns, c]
    v = reshape(permute(v, 0, 3, 1, 2, 4), n * rows, columns, 4, 4, 1, 1, c // depth, depth)
    panels = permute(reshape(weight, f // panel, panel, c // depth, depth, 3, 3), 4, 5, 0, 2, 1, 3)
    panels, evaluate = reshape(panels, 3, 3, f // panel, c // depth, panel * depth), partial(_evaluate, pairs, scale=2)
    u = stored(_along(_along(panels, 0, evaluate, to=0), 1, evaluate, to=1))
    u = permute(reshape(u, 1, 1, 4, 4, f // panel, c // depth, panel, depth), 0, 1, 2, 3, 4, 6, 5, 7)
    products = permute(_product(v.cast(INT32), u.cast(INT32)), 0, 2, 3, 1, 4, 5, 6, 7)
    m = reshape(_sum(Contraction, products, kept=6), n * rows, 4, 4, columns, f)

    interpolate = partial(_interpolate, pairs, 2)
    down = _along(permute(m, 0, 1, 3, 2, 4), 1, interpolate, to=1)  # [n·rows, i, columns, b, f]
    whole = reshape(_along(down, 3, interpolate, to=3), n, rows * 2, columns * 2, f)
    return _cropped(whole, n, *counts, f) >> 2


def weight_gradient(image: Node, gradient: Node, before: Sequence[int], tile: int) -> Node:
    """The gradient [f, c, 3, 3] of that weight. It is F(3×3, 4×4): each tile of the result's gradient is a filter."""
    pairs, side, c, (n, height, width, f) = _PAIRS[tile], tile + 2, image.shape[3], gradient.shape
    rows, columns = ceiling_division(height, tile), ceiling_division(width, tile)
    padded = _padded(image, before, (rows * tile + 2, columns * tile + 2))

    def transformed(x: Node, size: int, transform: Transform) -> Node:
        """[a, b, channels, n·rows, columns]. The forward pass has another layout, and so need not keep its own."""
        down = _along(_strips(x, size, tile), 3, transform, to=2)  # [n·rows, x, a, channels]
        return permute(_along(permute(_windows(down, 1, size, tile), 2, 0, 1, 3, 4), 4, transform, to=1), 0, 1, 4, 2, 3)

    v = transformed(padded, side, partial(_transform_patch, pairs))
    u = transformed(_padded(gradient, (0, 0), (rows * tile, columns * tile)), tile, partial(_evaluate, pairs))
    v, u = reshape(v, side, side, c, 1, n * rows, columns), reshape(u, side, side, 1, f, n * rows, columns)
    interpolate = partial(_interpolate, pairs, 3)
    down = _along(permute(_sum(Contraction, _product(v, u), kept=4), 2, 0, 1, 3), 1, interpolate, to=1)  # [c, ky, b, f]
    result = _along(down, 2, interpolate, to=2)  # [c, ky, kx, f]
    is_unsafe = expand(reshape(_is_unsafe(down, 1), c, 1, 1, 1), *result.shape)
    patches = reshape(permute(_patches(padded, height, width), 5, 3, 4, 0, 1, 2), c, 3, 3, 1, n, height, width)
    terms = _product(patches, reshape(permute(gradient, 3, 0, 1, 2), 1, 1, 1, f, n, height, width))
    return permute(staged(_or_direct(result, is_unsafe, terms)), 3, 0, 1, 2)
