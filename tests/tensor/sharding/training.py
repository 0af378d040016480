"""A small training run that the tests make on one device, on several, and on MPI's ranks."""

import numpy as np

from nbgrad import Tensor, jit, nn


class Net:
    def __init__(self):
        self.conv, self.norm = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm(4)
        self.up, self.down = nn.Linear(16, 8), nn.Linear(8, 3)

    def __call__(self, x):
        x = self.norm(self.conv(x)).relu().max_pool2d().flatten(1)
        return self.down(self.up(x).relu().dropout(0.25))


class Training:
    """`axes` names the parameters that are split. The others are replicated, and the batch is split if `by_data`."""

    def __init__(self, devices=None, axes=None, by_data=True, seed=1):
        Tensor.manual_seed(seed)
        self.net, self.devices, self.axis = Net(), devices, 0 if by_data else None
        for name, tensor in nn.state.get_state_dict(self.net).items() if devices else ():
            tensor.shard_(devices, (axes or {}).get(name))
        self.optimizer = nn.optim.SGD(nn.state.get_parameters(self.net), lr=0.1, momentum=0.9)

    @jit
    def step(self, images, labels):
        with Tensor.train():
            self.optimizer.zero_grad()
            loss = self.net(images).sparse_categorical_crossentropy(labels).backward()
            self.optimizer.step()
        return loss

    def batch(self, number):
        data = np.random.default_rng(number)
        batch = Tensor(data.normal(size=(8, 1, 6, 6)), dtype="float32"), Tensor(data.integers(3, size=8), dtype="int32")
        return [tensor.shard(self.devices, self.axis) if self.devices else tensor for tensor in batch]

    def run(self, steps=3):
        return [self.step(*self.batch(number)).item() for number in range(steps)]

    @property
    def state(self):
        return nn.state.get_state_dict({"net": self.net, "optimizer": self.optimizer})


TENSOR_PARALLEL = {"up.weight": 0, "up.bias": 0, "down.weight": 1}


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name].numpy(), tensor.numpy(), rtol=1e-4, atol=1e-6, err_msg=name)
