"""Rewrites a matmul or a convolution of quantised operands into the form that a dot product or a tensor core takes.

The bytes are multiplied and summed as integers, which is exact, and the scales are applied to the sums:

    matmul((a - za) * sa, (b - zb) * sb)    →    rows = a as [i, k0, k1]             k1: an instruction's terms
                                                 panels = b as [j0, k0, j1, k1]      j1: a register tile's columns
                                                 (sum(rows * panels) - corrections for za and zb) * (sa * sb)

All of that is ordinary graph operations. So quantising an activation fuses with its copy, and the packing of a weight,
with the sums of its columns, moves to the prologue. `recipes.dots` then finds the layout, and uses the instruction.
Where that takes int16, a 3×3 convolution may have its sums from `winograd.integer_convolution`, which is exact too.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from nbgrad.compile.ir.dtype import FLOAT32, INT16, INT32, UINT8, DType
from nbgrad.compile.ir.graph import Composite, Contraction, beneath
from nbgrad.compile.ir.instructions import Instruction
from nbgrad.compile.ir.node import Node, constant
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import Size, capacity, ceiling_division, largest
from nbgrad.compile.layouts.convolutions import winograd_padding
from nbgrad.compile.layouts.costs import integer_tiles_pay
from nbgrad.compile.layouts.dequantizing import VIEWS, Quantized, as_quantized
from nbgrad.compile.layouts.labelled import Labelled
from nbgrad.compile.layouts.movement import reshape
from nbgrad.compile.layouts.packing import Allowance
from nbgrad.compile.layouts.winograd import integer_convolution
from nbgrad.compile.target import Target

#: Packing an operand on every launch pays only if it is read for this many rows.
_FEWEST_ROWS = 16
#: With fewer products than this, the extra kernels cost more than they save.
_FEWEST_PRODUCTS = 1 << 15
#: A sum of more terms could wrap around in 32 bits, as a sum of floats would not.
_MOST_TERMS = 2**31 // 255**2
#: The columns of a panel on a GPU. Its recipe joins panels into wider tiles.
_GPU_PANEL = 32
#: Winograd's form holds 16 int16s for each 9 bytes of a weight.
_WINOGRAD_GROWTH = 32 / 9
#: The labels of j1 and k1.
_LANE, _DEPTH = "lane", "depth"


def as_integer_product(node: Node, target: Target, allowance: Allowance, winograd: bool) -> Node | None:
    """A composite's rewritten form, if it has one that pays. What is made of a steady node goes to the prologue."""
    dots = [dot for dot in (target.gpu.matrices if target.gpu else target.dots) if dot.c is INT32]
    if not dots or (product := _product_of(node)) is None or not product.has_plain_sums:
        return None
    dot, vectors, steady = dots[0], most_vectors(target), allowance.steady
    if target.gpu:  # whose instructions take bytes of either sign, and gain nothing for a few rows
        dtypes = product.a.values.node.dtype, product.b.values.node.dtype
        dot, vectors, steady = next((x for x in dots if (x.a, x.b) == dtypes), dot), _GPU_PANEL // dot.columns, set()
    if not product.is_worth_packing(dot, steady):
        return None
    a, b, panel = product.a, product.b, vectors * dot.columns
    weight = beneath(b.values.node, VIEWS)
    if winograd and _suits_winograd(node, dot, panel) and allowance.has_room(weight, _WINOGRAD_GROWTH):
        allowance.spend(weight, _WINOGRAD_GROWTH)
        total = _winograd_sums(product, dot, panel).cast(node.dtype)
    else:
        total = _direct_sums(product, dot, vectors).cast(node.dtype)
    if scale := a.scale.apply(Op.MUL, b.scale) if a.scale and b.scale else a.scale or b.scale:
        total = total.apply(Op.MUL, scale)
    return total.arranged(list(product.result)).node


def most_vectors(target: Target) -> int:
    """How wide a panel may be, so that the registers hold six rows of it."""
    return target.registers // 8


class Product(NamedTuple):
    """A matmul or a convolution, in the same words.

    a will be broadcast. b will be read as vectors along `column`, with neighbours along `term` in each lane.
    """

    a: Quantized
    b: Quantized
    result: dict[str, Size]
    column: str
    term: str
    slides: dict[str, Any]  # a convolution's `Slide` along each of its spatial axes

    @property
    def terms(self) -> dict[str, Size]:
        return {label: size for label, size in self.b.values.sizes.items() if label not in self.result}

    @property
    def has_plain_sums(self) -> bool:
        """Whether all of a sum's terms share their scales and zero points, so that those can be applied afterwards."""
        parts = filter(None, [self.a.zero, self.a.scale, self.b.zero, self.b.scale])
        if self.slides and self.a.zero and self.a.zero.labels:  # padding has one value
            return False
        return all(label in self.result and label not in self.slides for part in parts for label in part.labels)

    def is_worth_packing(self, dot: Instruction, steady: Collection[Node]) -> bool:
        rows = capacity(size for label, size in self.result.items() if label not in self.b.values.labels)
        return (
            all(isinstance(size, int) for size in (self.result[self.column], *self.terms.values()))
            and 2 * largest(self.result[self.column]) >= dot.columns
            and 2 * largest(self.terms[self.term]) >= dot.depth
            and (rows >= _FEWEST_ROWS or beneath(self.b.values.node, VIEWS) in steady)
            and rows * capacity(self.b.values.node.shape) >= _FEWEST_PRODUCTS
        )


def _product_of(node: Node) -> Product | None:
    name, listed, _ = node.argument(Composite)
    parameters, slides = dict(listed), {}
    if name == "matmul":
        left, right, result = (list(parameters[key]) for key in ("left", "right", "result"))
    elif name == "conv" and all(map(_only_pads, parameters["slides"], node.inputs[0].shape[3:], node.shape[3:])):
        slides = {f"position{axis}": slide for axis, slide in enumerate(parameters["slides"])}
        left, right, result = [*"ngc", *slides], [*"gfc", *map(_tap, slides)], [*"ngf", *slides]
    else:
        return None
    if (a := as_quantized(node.inputs[0], left)) is None or (b := as_quantized(node.inputs[1], right)) is None:
        return None
    columns, terms = [x for x in result if x not in left], [x for x in left if x not in result]
    if not columns or not terms:
        return None
    product = Product(a, b, dict(zip(result, node.shape, strict=True)), columns[-1], terms[-1], slides)
    return None if node.dtype is FLOAT32 and capacity(product.terms.values()) > _MOST_TERMS else product


def _only_pads(slide: Any, length: Size, count: Size) -> bool:
    """Whether a convolution has just the windows that fit in its padded image, and crops nothing."""
    fitting = (slide.before + length + slide.after - slide.span) // slide.stride + 1
    return bool(min(slide.before, slide.after) >= 0 and fitting == count)


def _tap(position: str) -> str:
    return f"tap of {position}"


def _suits_winograd(node: Node, dot: Instruction, panel: int) -> bool:
    """Transformed bytes need an instruction that takes int16, and four times their sum has to fit in 32 bits."""
    if dot.a is not INT16 or not winograd_padding(node):
        return False
    n, counts, inputs, outputs = node.shape[0], node.shape[3:], *map(largest, (node.inputs[0].shape[2], node.shape[2]))
    fits = 4 * 9 * inputs <= _MOST_TERMS and inputs % dot.columns == outputs % panel == 0
    return fits and integer_tiles_pay(n, counts, inputs, outputs)


def _winograd_sums(product: Product, dot: Instruction, panel: int) -> Labelled:
    image = _converted(product.a, INT16).values.arranged([*"gn", *product.slides, "c"]).stored().node
    weight = _converted(product.b, INT16).values.arranged([*"gfc", *map(_tap, product.slides)]).node
    image, weight = (reshape(node, *node.shape[1:]) for node in (image, weight))  # there is one group
    before, counts = [x.before for x in product.slides.values()], [product.result[x] for x in product.slides]
    sums = integer_convolution(image, weight, before, counts, panel, dot.depth)
    return Labelled(reshape(sums, 1, *sums.shape), (*"gn", *product.slides, "f"))


def _direct_sums(product: Product, dot: Instruction, vectors: int) -> Labelled:
    """Σ (a - za)·(b - zb) = Σ a·b - za·Σ b - zb·(Σ a - n·za), for n terms. It holds even where the sums wrap around."""
    # b stays in bytes even where int16 is wanted: widening it as it is read costs less than fetching it wide.
    held = product.b.values.node.dtype if dot.b is INT16 else dot.b
    a, b = _converted(product.a, dot.a), _converted(product.b, held)
    column, columns = product.column, largest(product.result[product.column])
    width = dot.columns * min(vectors, largest(ceiling_division(columns, dot.columns)))
    rows, panels = _rows(a, product, dot.depth).cast(INT32), _panels(b.values, product, dot.depth, width).cast(INT32)
    summed = [*(label for label in product.terms if label != product.term), product.term, _DEPTH]
    kept = [label for label in product.result if label != column]

    def with_whole_columns(sums: Labelled) -> Labelled:
        sums = sums.arranged([*kept, column, _LANE])
        sizes = {label: size for label, size in sums.sizes.items() if label != _LANE}
        return sums.reshaped(sizes | {column: sizes[column] * width}).shrunk({column: columns})

    every = {label: (rows.sizes | panels.sizes)[label] for label in (*kept, column, _LANE, *summed)}
    products = rows.broadcast(every).apply(Op.MUL, panels)
    total = with_whole_columns(products.summed(summed, Contraction))
    if a.zero:
        total = total.apply(Op.SUB, with_whole_columns(panels.summed(summed)).apply(Op.MUL, a.zero))
    if b.zero:
        sums = rows.summed(summed)
        if a.zero:
            sums = sums.apply(Op.SUB, Labelled(a.zero.node * capacity(product.terms.values()), a.zero.labels))
        total = total.apply(Op.SUB, sums.apply(Op.MUL, b.zero))
    return total


def _converted(operand: Quantized, dtype: DType) -> Quantized:
    """The same numbers, with values of the dtype that an instruction takes, and with any zero point in int32."""
    values, zero, scale = operand
    if dtype is INT16:  # which has room for the difference
        values = values.cast(INT16)
        return Quantized(values.apply(Op.SUB, zero.cast(INT16)) if zero else values, None, scale)
    shift = 0
    if values.node.dtype is not dtype:  # flipping the top bit adds 128 to a signed byte, and takes it from an unsigned
        values, shift = Labelled((values.node ^ 128).bitcast(dtype), values.labels), 128 if dtype is UINT8 else -128
    if zero and not zero.node.is_constant:
        return Quantized(values, Labelled(zero.node.cast(INT32) + shift, zero.labels), scale)
    shift += zero.node.value if zero else 0
    return Quantized(values, Labelled(constant(shift, INT32), ()) if shift else None, scale)


def _rows(a: Quantized, product: Product, depth: int) -> Labelled:
    """The broadcast operand, stored with its terms last. An image is padded with its zero point."""
    values = a.values.arranged(sorted(a.values.labels, key=lambda label: label == product.term))
    if any(slide.before or slide.after for slide in product.slides.values()):
        values = values.stored()  # by the kernel that makes them, which could not write the padding too
        fill = a.zero.node.cast(values.node.dtype) if a.zero else constant(0, values.node.dtype)
        for label, slide in product.slides.items():
            values = values.padded(label, slide.before, slide.after, fill)
    values = values.blocked(product.term, _DEPTH, depth).stored()
    for label, slide in product.slides.items():
        values = values.windows(label, product.result[label], _tap(label), slide.taps, slide.stride, slide.dilation)
    return values


def _panels(values: Labelled, product: Product, depth: int, width: int) -> Labelled:
    """The other operand, stored in the order in which a tile reads it."""
    values = values.blocked(product.term, _DEPTH, depth).blocked(product.column, _LANE, width)
    outer = [label for label in product.result if label != product.column]
    terms = [label for label in product.terms if label != product.term]
    return values.arranged([*outer, product.column, *terms, product.term, _LANE, _DEPTH]).stored()
