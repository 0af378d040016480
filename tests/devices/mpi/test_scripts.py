import json
import subprocess
import sys

import pytest

from nbgrad import nn
from tests.tensor.sharding.training import assert_same_state


def mpiexec(job, folder, ranks=2):
    command = ["mpiexec", "-n", str(ranks), sys.executable, "-m", "tests.devices.mpi.jobs", job, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            return process.communicate(timeout=240)[0], process.returncode
        finally:
            process.terminate()  # unlike a kill, it passes this on to the ranks


def test_two_ranks_train_to_one_processs_weights(one_process, tmp_path):
    assert mpiexec("train", tmp_path) == ("", 0)
    for name in ("data", "tensor"):
        assert_same_state(nn.state.safe_load(tmp_path / f"{name}0.safetensors"), one_process)
        assert (tmp_path / f"{name}0.safetensors").read_bytes() == (tmp_path / f"{name}1.safetensors").read_bytes()

    for rank in range(2):  # their clocks were 1,000 s apart
        events = json.loads((tmp_path / f"events{rank}.json").read_text())
        starts = {lane: start for lane, kind, _, start, _ in events if kind == "exchange"}
        assert starts.keys() == {"CPU@0", "CPU@1"} and abs(starts["CPU@0"] - starts["CPU@1"]) < 5


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ("raise", ["Rank 1 failed:", "in fail", "ZeroDivisionError"]),
        ("exit", ["but rank 1 has exited"]),
        ("hard exit", ["Rank 1 ended without finishing"]),
        ("kill", []),
    ],
)
def test_a_rank_that_fails_ends_the_job_and_leaves_the_checkpoint_whole(job, said, tmp_path):
    printed, status = mpiexec(job, tmp_path)
    assert (status != 0 or job == "hard exit") and all(text in printed for text in said), printed
    assert nn.state.safe_load(tmp_path / "last.safetensors")["x"].tolist() == [4.0, 5.0]


def test_without_mpi4py_the_error_says_what_to_install():
    code = "import sys, nbgrad; sys.modules['mpi4py'] = None; nbgrad.devices.mpi.world()"
    assert 'pip install ".[mpi]"' in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.models
@pytest.mark.parametrize("ranks", [1, 3])
def test_other_numbers_of_ranks(ranks, tmp_path):
    assert mpiexec("collectives", tmp_path, ranks) == ("", 0)
