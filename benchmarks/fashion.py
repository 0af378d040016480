"""Trains one conv net on Fashion-MNIST in nbgrad and in PyTorch, from the same weights and on the same batches.

Each runs in a process of its own, nbgrad from a cold cache. The clock starts when the data is loaded, and stops when
the test images have been classified, so it counts compiling.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from nbgrad import Context, Device, Tensor, jit, nn
from nbgrad.runtime import settings

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
EPOCHS, BATCH, TEST_BATCH, PEAK_RATE, WARM_UP = 2, 100, 500, 5e-3, 0.15
TARGET = 0.9


def layers_of(library, relu, pool, flatten):
    def block(inputs, outputs):
        return [library.Conv2d(inputs, outputs, 3, padding=1, bias=False), library.BatchNorm2d(outputs), relu, pool]

    return [*block(1, 16), *block(16, 32), flatten, library.Linear(32 * 7 * 7, 128), relu, library.Linear(128, 10)]


def our_layers():
    Tensor.manual_seed(0)
    return layers_of(nn, Tensor.relu, Tensor.max_pool2d, lambda x: x.flatten(1))


def in_nbgrad(data, weights):
    x_train, y_train, x_test, _ = map(Tensor, data)
    layers = our_layers()
    nn.state.load_state_dict(layers, {name: Tensor(array) for name, array in weights.items()}, verbose=False)
    optimizer = nn.optim.Adam(nn.state.get_parameters(layers))

    @jit
    @Context(TRAINING=1)
    def train(chosen, rate):
        optimizer.lr.assign(rate.reshape(optimizer.lr.shape))
        optimizer.zero_grad()
        (x_train[chosen] / 255).sequential(layers).cross_entropy(y_train[chosen]).backward()
        optimizer.step()

    @jit
    @Tensor.no_grad()
    def classify(chosen):
        return (x_test[chosen] / 255).sequential(layers).argmax(1)

    return lambda chosen, rate: train(Tensor(chosen), Tensor(rate)), lambda chosen: classify(Tensor(chosen)).numpy()


def in_pytorch(data, weights, layout):
    import torch

    torch.set_num_threads(settings.current().threads)
    x_train, y_train, x_test, _ = map(torch.from_numpy, data)
    model = torch.nn.Sequential(*layers_of(torch.nn, torch.nn.ReLU(), torch.nn.MaxPool2d(2), torch.nn.Flatten()))
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    model.to(memory_format=getattr(torch, layout))
    optimizer = torch.optim.Adam(model.parameters())

    def train(chosen, rate):
        model.train()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x_train[chosen] / 255), y_train[chosen].long()).backward()
        optimizer.step()

    @torch.no_grad()
    def classify(chosen):
        return model.eval()(x_test[chosen] / 255).argmax(1).numpy()

    return train, classify


SIDES = {
    "nbgrad": in_nbgrad,
    "PyTorch": lambda *given: in_pytorch(*given, "contiguous_format"),
    "PyTorch, channels last": lambda *given: in_pytorch(*given, "channels_last"),
}


def load():
    return [tensor.numpy() for tensor in nn.datasets.mnist(fashion=True, folder=DEBIAN if DEBIAN.is_dir() else None)]


def starting_weights():
    return {name: tensor.numpy() for name, tensor in nn.state.get_state_dict(our_layers()).items()}


def run(side):
    """One side's seconds and accuracy."""
    data, random = load(), np.random.default_rng(0)
    train, classify = SIDES[side](data, starting_weights())
    batches = np.concatenate([random.permutation(len(data[0])) for _ in range(EPOCHS)]).reshape(-1, BATCH)
    rates = np.interp(np.linspace(0, 1, len(batches)), (0, WARM_UP, 1), (PEAK_RATE / 25, PEAK_RATE, 0)).tolist()
    start, first = time.perf_counter(), math.inf
    for chosen, rate in zip(batches, rates, strict=True):
        train(chosen, rate)
        first = min(first, time.perf_counter() - start)
    guesses = np.concatenate([classify(chosen) for chosen in np.arange(len(data[2])).reshape(-1, TEST_BATCH)])
    return {"seconds": time.perf_counter() - start, "first": first, "accuracy": float(np.mean(guesses == data[3]))}


def report(row):
    row(f"Fashion-MNIST, {EPOCHS} epochs, {Device['CPU'].target.cores} cores", "Test accuracy", "Seconds", "First step")
    row("---", *["--:"] * 3)
    for side in SIDES:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"DEV": "CPU", "NBGRAD_CACHE_DIR": folder}
            result = json.loads(subprocess.check_output([sys.executable, "-m", __name__, side], env=environment))
        verdict = "" if result["accuracy"] >= TARGET else f", short of {TARGET:.0%}"
        row(side, f"{result['accuracy']:.1%}{verdict}", f"{result['seconds']:.1f}", f"{result['first']:.2f}")


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1])))
