"""Where rounding, or a value that is not finite, decides an operator's result, it is onnxruntime's."""

import itertools

import numpy as np
import onnx.defs
import pytest

from nbgrad.formats.onnx import OnnxRunner
from nbgrad.formats.onnx.operators import elementwise, find_operator
from tests.formats.onnx.building import assert_matches_onnxruntime, one_node

SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan, 100, -100, 1e30, -1e30, 1e-30])


def takes_floats_alone(schema):
    operator = find_operator(schema.name, 22)
    if schema.domain or operator is None or schema.name == "Where" or not onnx.defs.has(schema.name, 22):
        return False
    is_elementwise = operator.function.__module__ == elementwise.__name__ or schema.name in elementwise._METHODS
    return is_elementwise and "tensor(float)" in schema.inputs[0].types


@pytest.mark.parametrize("schema", [*filter(takes_floats_alone, onnx.defs.get_all_schemas())], ids=lambda x: x.name)
def test_an_elementwise_operator_on_special_values(schema):
    is_binary = schema.min_input == 2 or schema.max_input > 3
    inputs = [grid.copy() for grid in np.meshgrid(SPECIAL, SPECIAL)] if is_binary else [SPECIAL]
    assert_matches_onnxruntime(*one_node(schema.name, inputs, opset=22, **{"fmod": 1} if schema.name == "Mod" else {}))


@pytest.mark.parametrize(("low", "high"), [(np.nan, 1), (0, np.nan), (None, 1), (0, None), (2, -2), (np.inf, None)])
def test_clip_with_special_bounds(low, high):
    assert_matches_onnxruntime(*one_node("Clip", [SPECIAL, *[x if x is None else np.float32(x) for x in (low, high)]]))


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"])
def test_the_nearest_element(mode, rounding):
    options = {"mode": "nearest", "coordinate_transformation_mode": mode, "nearest_mode": rounding}
    for length, scale in itertools.product([9, 21], [1 / 3, 0.6, 7 / 3]):
        x = np.arange(length, dtype=np.float32)
        for given in ([np.float32([scale])], [None, np.int64([length * scale])]):
            assert_matches_onnxruntime(*one_node("Resize", [x, None, *given], **options))


@pytest.mark.parametrize("is_reordered", [False, True])
def test_matmul_n_bits_with_a_bias(is_reordered):
    numbers = np.random.default_rng(0)
    a, scales, bias = (numbers.uniform(0, 1, shape).astype(np.float32) for shape in [(2, 32), 6, 3])
    blocks = numbers.permutation(np.arange(32, dtype=np.int32) // 16) if is_reordered else None
    inputs = [a, numbers.integers(256, size=(3, 2, 8), dtype=np.uint8), scales, None, blocks, bias]
    assert_matches_onnxruntime(
        *one_node("MatMulNBits", inputs, domain="com.microsoft", K=32, N=3, block_size=16, bits=4)
    )


def test_an_input_that_is_not_supported_is_refused_as_the_model_loads():
    model, _ = one_node("MatMulNBits", [SPECIAL] * 7, domain="com.microsoft", K=32, N=3, block_size=16)
    with pytest.raises(NotImplementedError, match=r"input 7 of com\.microsoft\.MatMulNBits"):
        OnnxRunner(model)
