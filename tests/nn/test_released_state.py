"""What release 0.1.0 saved still loads, whole, and carries on as it would have there."""

from pathlib import Path

import pytest

from nbgrad import Tensor, nn
from nbgrad.nn.state import get_state_dict, load_state_dict, safe_load
from tests.nn.saved.write import RUNS, X, start, train
from tests.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("error")


def read(name, prefix):
    tensors = safe_load(Path(__file__).with_name("saved") / f"{name}.safetensors")
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


@pytest.mark.parametrize("name", RUNS)
def test_training_resumes(name):
    run = start(name, **{"cycle_momentum": False} if "cycle" in name else {})
    load_state_dict(run, read(name, "saved."), verbose=False)
    train(run)
    expected = read(name, "later.")
    assert get_state_dict(run).keys() == expected.keys()
    for key, tensor in get_state_dict(run).items():
        assert_close(tensor, expected[key], rtol=1e-4, what=key)


@pytest.mark.parametrize("name", ["sgd_cycle", "adam_cycle"])
def test_one_cycle_resumes_with_its_momentum_cycled(name):
    run, saved = start(name), read(name, "saved.")
    train(run)  # so that there is a velocity for the load to clear
    load_state_dict(run, saved, verbose=False)
    for key, tensor in get_state_dict(run).items():
        assert_close(tensor, saved[key] if key in saved else tensor.zeros_like(), what=key)
    train(run)
    assert_close(run["scheduler"].optimizer.lr, read(name, "later.")["scheduler.optimizer.lr"])


@pytest.mark.parametrize("kind", ["int8", "fp8", "nf4"])
def test_a_quantised_layer_gives_its_results(kind):
    layer = nn.quantize(nn.Linear(64, 3), kind)
    load_state_dict(layer, read(kind, "saved."), verbose=False)
    assert_close(layer(Tensor(X)), read(kind, "later.")["result"])
