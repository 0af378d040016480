"""Chooses a form for each convolution and each of its gradients: as it is, with its channels last, or Winograd's.

In the composites, an image is [n, group, c, *lengths], a weight [group, f, c, *taps], a result [n, group, f, …].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from nbgrad.compile.ir.batching import with_leading_axis
from nbgrad.compile.ir.combiner import SUM
from nbgrad.compile.ir.graph import Composite, Graph, Reduction, Strided, beneath, composite_name
from nbgrad.compile.ir.log import record_step
from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import Symbolic, capacity, largest
from nbgrad.compile.layouts import winograd
from nbgrad.compile.layouts.channels import Layouts, order_in_memory, reordered
from nbgrad.compile.layouts.costs import ALGORITHMS, best_tile
from nbgrad.compile.layouts.movement import permute, reshape, staged, staged_as, stored
from nbgrad.compile.layouts.packing import Allowance, packed, panel_width
from nbgrad.compile.target import Options, Target

CHANNELS = (1, 2)
#: A convolution with no other after it pays to transpose its result, which is little beside so many terms.
_MANY_TERMS = 200

Once = Callable[[Node], Node]


def winograd_padding(node: Node) -> list[int] | None:
    """The padding before each axis, if a node is a convolution that Winograd's algorithm can compute."""
    if not composite_name(node).startswith("conv") or node.inputs[0].shape[1] != 1:
        return None
    slides = dict(node.argument(Composite).parameters)["slides"]
    is_plain = all((x.taps, x.stride, x.dilation) == (3, 1, 1) and 0 <= x.before <= 2 and x.after >= 0 for x in slides)
    return [slide.before for slide in slides] if is_plain and len(slides) == 2 else None


class Convolutions:
    """Each method takes a composite as it was, `old`, and as it is with its new operands, `node`."""

    def __init__(self, graph: Graph, target: Target, options: Options, layouts: Layouts, allowance: Allowance) -> None:
        self.target, self.options, self.layouts, self.allowance = target, options, layouts, allowance
        self.devices = graph.sharding.devices if graph.sharding else 1
        self.chosen = {graph.nodes[at]: word for at, word in options.choices if word in ALGORITHMS}
        convolutions = [node for node in graph.nodes if composite_name(node) in ("conv", "conv_transpose")]
        images = [node.inputs[0] for node in convolutions if not _has_narrow_groups(node)]
        self.before_a_convolution = set(walk(images))

    def rewrite(self, old: Node, node: Node) -> Node:
        if composite_name(node) == "conv_weight_gradient":
            return self.winograd_gradient(old, node) if self.tile(old) else self.direct_gradient(node)
        return self.winograd(old, node) if self.tile(old) else self.direct(old, node)

    def tile(self, old: Node) -> int | None:
        """The side of the tile for Winograd's algorithm, or None for the direct form."""
        if not self.options.winograd or not winograd_padding(old):
            return None
        is_gradient, (image, other) = composite_name(old) == "conv_weight_gradient", old.inputs
        n, _, outputs, *counts = other.shape if is_gradient else old.shape
        has_even_parts = self.devices == 1 or (isinstance(n, int) and n % self.devices == 0)
        if not panel_width(outputs, self.target) or (is_gradient and not has_even_parts):
            return None
        is_kept = not is_gradient and self.allowance.has_room(other, growth=4)
        return best_tile(n, counts, image.shape[2], outputs, is_kept, self.target, self.chosen.get(old))

    def direct(self, old: Node, node: Node) -> Node:
        (image, weight), lanes = node.inputs, self.target.vector_bytes // 4
        groups, outputs, inputs = map(largest, (weight.shape[0], node.shape[2], image.shape[2]))
        taps = capacity(weight.shape[3:])
        is_depthwise = inputs == outputs == 1
        if Symbolic in map(type, weight.shape):
            return node
        if _has_narrow_groups(node):
            return node.with_inputs((staged(image), weight)) if image in self.layouts else node
        if image not in self.layouts:
            is_wide = (groups if is_depthwise else outputs) >= lanes
            if not is_wide or not ((taps > 1 and inputs * taps >= _MANY_TERMS) or old in self.before_a_convolution):
                return node
            if is_depthwise or (inputs >= lanes and taps > 1):
                image = self.layouts.copy_of(image, CHANNELS, staged)
        column, term = (1, 2) if composite_name(node) == "conv" else (2, 1)
        window = range(3, len(weight.shape))
        if outputs == 1:
            weight = staged_as(weight, column, *window, 0, term)
        else:
            terms = (*window, term) if image in self.layouts else (term, *window)
            weight = packed(weight, column, terms, panel_width(outputs, self.target) or outputs)
        self.allowance.spend(old.inputs[1])
        # A depthwise convolution computes its image a part at a time. Another's is padded by whatever stores it.
        change = partial(self.in_direct_form, staged if is_depthwise else _once_for(old.inputs[0]))
        new = node.argument(Composite).expanded((image, weight), change)
        record_step("channels_last", "A convolution's vectors run along its channels, so those are last.", node, new)
        return new

    def in_direct_form(self, once: Once, node: Node) -> Node:
        """An operation in a convolution's expansion, whose sum is of [n, group, f, *positions, c, *taps]."""
        layouts, channels = self.layouts, self.layouts.get(node.inputs[0], ()) if node.inputs else ()
        if node.op is Op.MUL:
            return layouts.note(node, channels)
        if node.op is Op.PAD and channels:
            return layouts.copy_of(layouts.follow(node), channels, once)
        if node.op is not Op.REDUCE:
            return layouts.follow(node)
        kept, rank = len(node.shape), len(node.inputs[0].shape)
        terms = (*range(kept + 1, rank), kept) if channels else range(kept, rank)
        return layouts.note(reordered(node, (*order_in_memory(kept, CHANNELS), *terms)), CHANNELS)

    def direct_gradient(self, node: Node) -> Node:
        """Its sum is of [group, f, c, *taps, n, *positions], and its vectors run along an operand's channels."""
        image, gradient = node.inputs
        if image not in self.layouts and gradient not in self.layouts:
            return node
        is_depthwise = node.shape[1] == node.shape[2] == 1
        first, *last = (1, 2, 0) if is_depthwise else (0, 2, 1) if gradient in self.layouts else (0, 1, 2)
        order = (first, *range(3, len(node.shape)), *last)

        def change(part: Node) -> Node:
            if part.op is not Op.REDUCE:
                return part if part.op is Op.MUL else self.layouts.follow(part)
            new = reordered(part, (*order, *range(len(order), len(part.inputs[0].shape))))
            return stored(staged_as(new, *order))  # it goes back to the weight's own layout

        return node.argument(Composite).expanded(node.inputs, change)

    def winograd(self, old: Node, node: Node) -> Node:
        (image, weight), before, tile = node.inputs, winograd_padding(node), self.tile(old)
        panel, weight = panel_width(node.shape[2], self.target), reshape(weight, *weight.shape[1:])
        assert before and tile and panel
        self.allowance.spend(old.inputs[1], growth=(tile + 2) ** 2 / 9)
        if composite_name(node) == "conv_transpose":  # which is a convolution with each filter turned half way round
            before, weight = [2 - amount for amount in before], permute(weight, 1, 0, 2, 3)
            weight = Node(Op.SLICE, weight.dtype, (weight,), Strided((0, 0, 2, 2), (1, 1, -1, -1)), weight.shape)
        pixels = _as_pixels(image, _once_for(old.inputs[0]))
        new = permute(winograd.convolution(pixels, weight, before, node.shape[3:], tile, panel), 0, 3, 1, 2)
        return self.layouts.note(_show_winograd(node, reshape(new, *node.shape), tile), CHANNELS)

    def winograd_gradient(self, old: Node, node: Node) -> Node:
        (image, gradient), before, tile = node.inputs, winograd_padding(node), self.tile(old)
        assert before and tile
        compute = partial(winograd.weight_gradient, before=before, tile=tile)
        operands = _as_pixels(image, stored), _as_pixels(gradient, stored)
        new = compute(*operands) if self.devices == 1 else _summed_by_parts(compute, operands, self.devices)
        return _show_winograd(node, reshape(stored(new), *node.shape), tile)


def _summed_by_parts(compute: Callable[..., Node], batches: Sequence[Node], parts: int) -> Node:
    """A sum over a batch, as the sum of its results for equal parts of the batch.

    Each device then finishes its own part. They would otherwise exchange Winograd's products, which are far larger.
    """
    whole = [reshape(x, parts, x.shape[0] // parts, *x.shape[1:]) for x in batches]
    done = {Node(Op.INPUT, x.dtype, (), slot, x.shape[1:]): x for slot, x in enumerate(whole)}
    for node in walk([result := compute(*done)]):
        if node.inputs:
            operands, arg = tuple(done.get(x, x) for x in node.inputs), with_leading_axis(node.op, node.arg)
            done[node] = Node(node.op, node.dtype, operands, arg, (parts, *node.shape))
    return Node(Op.REDUCE, result.dtype, (staged(done[result]),), Reduction(SUM, (0,)), result.shape)


def _has_narrow_groups(convolution: Node) -> bool:
    """Whether each group's results would fill so little of a vector that pixels make better lanes."""
    _, groups, outputs, *_ = map(largest, convolution.shape)
    return groups > 1 and outputs in (2, 3)


def _show_winograd(old: Node, new: Node, tile: int) -> Node:
    record_step("winograd", f"conv(d, g) → Aᵀ (Σ Bᵀ d B · G g Gᵀ) A, for each {tile}×{tile} tile", old, new)
    return new


def _once_for(image: Node) -> Once:
    """A copy of an input can be part of the convolution's kernel. What has to be computed has a kernel of its own."""
    return staged if beneath(image, (Op.RESHAPE,)).op is Op.INPUT else stored


def _as_pixels(image: Node, once: Once) -> Node:
    """An image of one group, as [n, y, x, c]."""
    n, _, channels, height, width = image.shape
    return once(permute(reshape(image, n, channels, height, width), 0, 2, 3, 1))
