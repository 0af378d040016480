"""How the time and the memory of a program's first result grow with its size: each case at n and at 10n."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np

from nbgrad import Tensor, jit, nn


def ones(*shape):
    return Tensor(np.ones(shape, np.float32))


def depth(n):
    x, w = ones(16, 16), ones(16, 16)
    for _ in range(n):
        x = (x @ w).relu()
    return x


def gradient_depth(n):
    x, weights = ones(16, 16), [ones(16, 16).requires_grad_() for _ in range(n)]
    for w in weights:
        x = (x @ w).tanh()
    return Tensor.realize(*x.sum().gradient(*weights))


def time_steps(n):
    h, w, xs = ones(4, 16), ones(16, 16), ones(n, 4, 16)
    for t in range(n):
        h = (h @ w + xs[t]).tanh()
    return h


def one_sum(n):
    return sum(ones(2).sum() for _ in range(n))


def stack(n):
    return Tensor.stack([ones(4) for _ in range(n)])


def cat(n):
    return Tensor.cat([ones(1 + part % 7, 4) for part in range(n)])


def parameters(n):
    layers = [nn.Linear(8, 8) for _ in range(n // 2)]
    optimizer = nn.optim.AdamW(nn.state.get_parameters(layers))

    @jit
    def step(x):
        optimizer.zero_grad()
        loss = x.sequential(layers).square().mean().backward()
        nn.clip_grad_norm_(optimizer.params, 1.0)
        optimizer.step()
        return loss

    return [step(ones(4, 8)) for _ in range(2)][-1]


def reshapes(n):
    x = ones(210)
    for step in range(n):
        x = x.reshape([(6, 35), (10, 21), (14, 15)][step % 3]).T
    return x


def nested_slices(n):
    base = view = ones(n + 8)
    for _ in range(n):
        view = view[1:]
    view.assign(2)
    return base


CASES = {
    "`(x @ w).relu()`, n deep": (depth, 400),
    "the gradients of n layers": (gradient_depth, 200),
    "`(h @ w + xs[t]).tanh()`, for n steps": (time_steps, 256),
    "one sum of n sums": (one_sum, 300),
    "`stack` of n tensors": (stack, 600),
    "`cat` of n tensors, of 7 lengths": (cat, 600),
    "a jitted, clipped AdamW step of n parameters": (parameters, 100),
    "n reshapes and transposes": (reshapes, 180),
    "a write through n nested slices": (nested_slices, 800),
}


def measure(name, n, what):
    """Seconds, or the most bytes that Python and NumPy held, from recording to the result."""
    (ones(1) + 1).realize()  # loads the passes and LLVM
    if what == "bytes":
        tracemalloc.start()
    start = time.perf_counter()
    globals()[name](n).realize()
    return tracemalloc.get_traced_memory()[1] if what == "bytes" else time.perf_counter() - start


def cold(case, n, what):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.growth", case.__name__, str(n), what]
        return float(subprocess.check_output(command, env=os.environ | {"NBGRAD_CACHE_DIR": folder}))


def report(row):
    row("From a cold cache", "n", "Seconds", "At 10n", "Growth", "MB", "At 10n", "Growth")
    row("---", *["--:"] * 7)
    for title, (case, n) in CASES.items():
        seconds = [min(cold(case, size, "seconds") for _ in range(2)) for size in (n, 10 * n)]
        megabytes = [cold(case, size, "bytes") / 1e6 for size in (n, 10 * n)]
        cells = [(f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}×") for small, large in (seconds, megabytes)]
        row(title, f"{n:,}", *cells[0], *cells[1])


if __name__ == "__main__":
    print(measure(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
