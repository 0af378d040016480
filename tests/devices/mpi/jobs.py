"""What the ranks do: `mpiexec -n 2 python -m tests.devices.mpi.jobs JOB FOLDER`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import nbgrad
from nbgrad import Tensor, nn
from nbgrad.devices.sharding import ranks
from nbgrad.report.events import events
from nbgrad.report.report import record_of
from tests.tensor.sharding.programs import check
from tests.tensor.sharding.training import TENSOR_PARALLEL, Training


def train(world, folder):
    # Each rank has a seed of its own, and yet all must start from rank 0's weights and drop the same units.
    for name, axes in (("data", {}), ("tensor", TENSOR_PARALLEL)):
        training = Training(world, axes, by_data=not axes, seed=1 + world.rank * (not axes))
        training.run()
        nn.state.safe_save(training.state, folder / f"{name}{world.rank}.safetensors")
    collectives(world)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "MOST_BYTES", 50_001)
        collectives(world)
    own_parts(world)
    disagreements(world)
    clocks(world, folder)


def collectives(world):
    for seed in (3, 12, 21):
        check(seed, world, length=2)
    rows = np.random.default_rng(0).integers(-9, 9, (len(world), 70_001)).astype(np.float32)
    rows[-1, 5] = np.nan
    x = Tensor(rows).shard(world, 0)
    np.testing.assert_array_equal(x.sum(0).numpy(), rows.sum(0))
    np.testing.assert_array_equal(x.max(0).numpy(), rows.max(0))
    np.testing.assert_array_equal(x.shard(world, 1).numpy(), rows)
    assert "only all ranks together can read" in repr(x.shard(world, 1).realize())


def own_parts(world):
    own = Tensor([[1.0, 2.0], [10.0, 20.0]][world.rank], requires_grad=True)
    whole = own.shard(world, 0, part=True)
    assert (whole.tolist(), whole.sum().item()) == ([1, 2, 10, 20], 33)
    assert whole.square().sum().gradient(own)[0].tolist() == (own * 2).tolist()
    Tensor.manual_seed(world.rank)  # new weights need no common seed
    assert nn.Linear(2, 4).weight.realize().shard(world, 0).numpy().shape == (4, 2)


def disagreements(world):
    x = Tensor([0, 1, 2, 9]).shard(world, 0).realize()
    with pytest.raises(IndexError, match="index 9"):
        Tensor([1.0, 2.0, 3.0]).shard(world)[x].sum().item()
    with pytest.raises(RuntimeError, match="Every rank must compute and read the same sharded tensors"):
        x.numpy() if world.rank else x.sum().item()
    for own in ([1.0] * (4 + 2 * world.rank), [1.0 + 9 * world.rank, 2.0]):  # as from loaders that differ
        with pytest.raises(RuntimeError, match=r"splitting different tensors.*shard\(world, 0, part=True\)"):
            Tensor(own).shard(world, 0).sum().item()
    with pytest.raises(RuntimeError, match=r"same shape and dtype, not int32\[1\] and int32\[2\]"):
        Tensor([0] * (1 + world.rank)).shard(world, 0, part=True)
    batch = Tensor.rand(4 + 2 * world.rank).shard(world, 0)
    for _ in ("lazy", "stored"):
        with pytest.raises(RuntimeError, match=r"on split axes of length [46], but .* of length [46]"):
            batch.mean().item()
        batch.realize()
    total = x.sum().realize()
    x += x.max()  # a write that needs an exchange, and that one rank's own work must leave alone
    if world.rank == 0:
        assert total.item() == 12 and (Tensor([1]) + 1).item() == 2
    assert x.tolist() == [9, 10, 11, 18]


def clocks(world, folder):
    x, clock = Tensor([1.0, 2.0]).shard(world, 0).realize(), time.perf_counter
    time.perf_counter = lambda: clock() + 1000 * world.rank  # as on another machine
    with nbgrad.capture() as report:
        x.exp().sum().realize()
    report.repeat()
    (folder / f"events{world.rank}.json").write_text(json.dumps(events(record_of(report))))


def fail(world, folder, how):
    x = Tensor([1.0, 2.0]).shard(world, 0)
    for step in range(1000):
        x.assign(x + (x.sum() > 0)).realize()
        nn.state.safe_save({"x": x}, folder / "last.safetensors")
        if step == 2 and world.rank == 1:
            how()


JOBS = {
    "train": train,
    "collectives": lambda world, _: collectives(world),
    "raise": lambda *given: fail(*given, lambda: 1 / 0),
    "exit": lambda *given: fail(*given, sys.exit),
    "hard exit": lambda *given: fail(*given, lambda: os._exit(0)),
    "kill": lambda *given: fail(*given, lambda: os.kill(os.getpid(), signal.SIGKILL)),
}

if __name__ == "__main__":
    JOBS[sys.argv[1]](nbgrad.devices.mpi.world(), Path(sys.argv[2]))
