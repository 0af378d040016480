"""How long a program's first call takes, from a cold cache and in a second process, beside the released commit."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
RELEASE, TURNS = "4ddc868", 3
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three most important inventions of the nineteenth century, and how each changed life, are"


def resnet(folder):
    from nbgrad import Tensor, jit
    from nbgrad.formats.onnx import OnnxRunner

    runner, images = jit(OnnxRunner(f"{folder}/resnet50.onnx")), Tensor(np.ones((1, 3, 224, 224), np.float32))
    return lambda: runner({"images": images})["logits"].numpy()


def transformer(folder):
    from benchmarks.libraries import LIBRARIES
    from benchmarks.training import TRAINING

    ops, workload = LIBRARIES["nbgrad"](), next(one for one in TRAINING if one.key == "transformer")
    return workload.function(ops, *map(ops.tensor, workload.inputs()))


def smollm(folder):
    from nbgrad.models import Llama

    model = Llama.from_pretrained(SMOLLM)
    return lambda: next(model.generate(PROMPT))


PROGRAMS = {
    "ResNet-50, from ONNX": resnet,
    "the transformer's training step": transformer,
    "SmolLM2's first token": smollm,
}


def write_resnet(folder):
    import torch

    from benchmarks.references import TorchResNet

    names = {"input_names": ["images"], "output_names": ["logits"]}
    with warnings.catch_warnings(action="ignore"):
        model, images = TorchResNet("resnet50").eval(), torch.ones(1, 3, 224, 224)
        torch.onnx.export(model, (images,), f"{folder}/resnet50.onnx", dynamo=False, **names)


def cold_and_warm(program, package, folder):
    """The seconds of the first call in two new processes that share a new cache, with the nbgrad in `package`."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NBGRAD_CACHE_DIR": cache, "PYTHONPATH": str(ROOT)}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        command = [sys.executable, "-m", "benchmarks.first_call", program.__name__, folder]
        return [float(subprocess.check_output(command, env=environment, cwd=package).split()[-1]) for _ in range(2)]


def report(row):
    row("First call, seconds", "Cold", "Released", "Sooner by", "Second process", "Released", "Sooner by")
    row("---", *["--:"] * 6)
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "nbgrad"], cwd=ROOT)
        subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
        write_resnet(folder)
        for package in (ROOT, folder):
            subprocess.run([sys.executable, "-m", "compileall", "-q", "nbgrad"], cwd=package, check=True)
        for title, program in PROGRAMS.items():
            turns = [[cold_and_warm(program, package, folder) for package in (ROOT, folder)] for _ in range(TURNS)]
            cells = []
            for process in range(2):
                ours, released = (statistics.median(turn[version][process] for turn in turns) for version in range(2))
                cells += [f"{ours:.2f}", f"{released:.2f}", f"{released / ours:.1f}×"]
            row(title, *cells)


if __name__ == "__main__":
    call = globals()[sys.argv[1]](sys.argv[2])
    start = time.perf_counter()
    call()
    print(time.perf_counter() - start)
