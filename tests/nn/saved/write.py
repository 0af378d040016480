"""How the files beside this one were written, by release 0.1.0. They must never be written again.

Each holds a checkpoint after three steps, under `saved.`, and what that release had three steps later, under `later.`.
"""

from pathlib import Path

import numpy as np

from nbgrad import Tensor, nn
from nbgrad.nn import lr_scheduler as schedulers
from nbgrad.nn.state import get_parameters, get_state_dict, safe_save

X = np.linspace(-1, 1, 3 * 64, dtype=np.float32).reshape(3, 64)


def warm_up_then_cosine(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=4), schedulers.CosineAnnealingLR(optimizer, 9, 0.001)]
    return schedulers.SequentialLR(optimizer, parts, [4])


def group(params):
    return nn.optim.OptimizerGroup(nn.optim.Muon(params[:1], 0.01), nn.optim.LAMB(params[1:], 0.01))


RUNS = {
    "sgd_step": lambda params: schedulers.StepLR(nn.optim.SGD(params, 0.01, momentum=0.9), 2, 0.5),
    "adamw_sequence": lambda params: warm_up_then_cosine(nn.optim.AdamW(params, 0.01)),
    "group_cosine": lambda params: schedulers.CosineAnnealingLR(group(params), 4),
    "sgd_cycle": lambda params, **options: schedulers.OneCycleLR(nn.optim.SGD(params), 0.01, 10, **options),
    "adam_cycle": lambda params, **options: schedulers.OneCycleLR(nn.optim.Adam(params), 0.01, 10, **options),
}


def start(name, **options):
    """A model, one of whose weights is frozen, and its scheduler."""
    model = [nn.Linear(64, 2), Tensor.tanh, nn.Linear(2, 2)]
    model[0].bias.requires_grad = False
    return {"model": model, "scheduler": RUNS[name](get_parameters(model), **options)}


def train(run):
    optimizer = run["scheduler"].optimizer
    with Tensor.train():
        for _ in range(3):
            optimizer.zero_grad()
            (Tensor(X).sequential(run["model"]) - 1).square().mean().backward()
            optimizer.step()
            run["scheduler"].step()


def copied(thing, prefix):
    return {name: Tensor(tensor.numpy()) for name, tensor in get_state_dict(thing, prefix).items()}


if __name__ == "__main__":
    Tensor.manual_seed(0)
    for name in RUNS:
        train(run := start(name))
        saved = copied(run, "saved.")
        train(run)
        safe_save(saved | copied(run, "later."), Path(__file__).with_name(f"{name}.safetensors"))
    for kind in ("int8", "fp8", "nf4"):
        layer = nn.quantize(nn.Linear(64, 3), kind)
        state = get_state_dict(layer, "saved.") | {"later.result": layer(Tensor(X))}
        safe_save(state, Path(__file__).with_name(f"{kind}.safetensors"))
