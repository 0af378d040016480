import numpy as np
import pytest

from nbgrad import Tensor, capture, nn
from nbgrad.report.report import record_of
from tests.tensor.sharding.training import TENSOR_PARALLEL, Training, assert_same_state

TWO, THREE = ("CPU:0", "CPU:1"), ("CPU:0", "CPU:1", "CPU:2")


@pytest.fixture(scope="module")
def alone():
    training = Training()
    return training.run(), training.state


@pytest.mark.parametrize(
    ("devices", "axes", "by_data"), [(TWO, {}, True), (THREE, {}, True), (TWO, TENSOR_PARALLEL, False)]
)
def test_training_under_jit_gives_one_devices_weights(alone, devices, axes, by_data):
    training = Training(devices, axes, by_data)
    np.testing.assert_allclose(training.run(), alone[0], rtol=1e-5)
    assert_same_state(training.state, alone[1])
    assert training.step.trace_count == 1
    for name, tensor in nn.state.get_state_dict(training.net).items():
        assert tensor.shard_axis == axes.get(name)
    assert [one.shard_axis for one in training.optimizer.velocity] == [x.shard_axis for x in training.optimizer.params]


def schedule_of_a_step(training):
    training.run(1)
    with capture() as report:
        training.run(1)
    (run,) = record_of(report).runs
    return run


def test_gradients_travel_together_and_weights_are_updated_in_place():
    training = Training(TWO)
    run = schedule_of_a_step(training)
    exchanges = run.schedule.exchanges
    assert {one.collective.name for one in exchanges} == {"all_reduce"}
    shapes = [[tuple(size for size in node.shape if size != 1) for node in one.outputs] for one in exchanges]
    assert any({(4, 3, 3), (8, 16), (3, 8), (8,), (3,)} <= set(together) for together in shapes)
    assert len(run.memory.overwritten) >= 2 * len(training.optimizer.params)


def test_tensor_parallel_layers_need_one_all_reduce_each_way():
    exchanges = schedule_of_a_step(Training(TWO, TENSOR_PARALLEL, by_data=False)).schedule.exchanges
    assert [str(one) for one in exchanges] == ["all_reduce of float32[8, 3]", "all_reduce of float32[8, 16]"]


def test_split_weights_with_a_split_batch_keep_adams_state_split():
    def train(devices):
        Tensor.manual_seed(0)
        layer, x = nn.Linear(4, 6), Tensor.randn(32, 4)
        for tensor in (layer.weight, layer.bias, x) if devices else ():
            tensor.shard_(devices, 0)
        optimizer = nn.optim.Adam([layer.weight, layer.bias], lr=0.1)
        with capture() as report:
            layer(x).square().mean().backward()
            optimizer.step()
        return layer, optimizer, record_of(report).runs[-1].schedule

    (layer, optimizer, schedule), (expected, *_) = train(TWO), train(None)
    assert {one.collective.name for one in schedule.exchanges} == {"all_gather", "reduce_scatter"}
    moments = [x for x in nn.state.get_parameters(optimizer) if x.shape == layer.weight.shape]
    assert [x.shard_axis for x in moments] == [0, 0, 0]
    assert_same_state(vars(layer), vars(expected))


def test_a_checkpoint_loads_whatever_the_sharding(alone, tmp_path):
    first = Training(TWO, TENSOR_PARALLEL, by_data=False)
    first.run()
    nn.state.safe_save(first.state, tmp_path / "run.safetensors")
    for other in (Training(seed=2), Training(THREE, {"up.weight": 1}, seed=2)):
        axes = [tensor.shard_axis for tensor in other.state.values()]
        nn.state.load_state_dict(other.state, nn.state.safe_load(tmp_path / "run.safetensors"), verbose=False)
        assert_same_state(other.state, alone[1])
        assert [tensor.shard_axis for tensor in other.state.values()] == axes
    narrow = {"net.up.weight": Tensor.zeros(8, 16, dtype="half").shard(TWO, 1)}
    nn.state.load_state_dict(narrow, nn.state.safe_load(tmp_path / "run.safetensors"), strict=False, verbose=False)
    np.testing.assert_array_equal(narrow["net.up.weight"].numpy(), first.net.up.weight.numpy().astype(np.float16))
