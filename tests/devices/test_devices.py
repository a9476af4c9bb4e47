import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="PyTorch takes one accelerator, and the CUDA tests use the real one"
)
def test_every_method_and_provider_on_a_fake_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("on_fake_device.py")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


def test_make_gpu_writes_every_outcome_to_one_file_within_its_limits(tmp_path):
    assert sum(job.seconds for job in gpu.JOBS) < 9 * 60
    programs = {"Good": "print(6 * 7)", "Bad": "1 / 0", "Stuck": "import time; print('so', 'far'); time.sleep(60)"}
    jobs = [gpu.Job(title, ["-c", code], 2 if title == "Stuck" else 60) for title, code in programs.items()]
    assert not gpu.write_report(jobs, "A card", tmp_path / "out.md")
    good, bad, stuck = (tmp_path / "out.md").read_text().split("\n## ")[1:]
    assert [part.partition(",")[0] for part in (good, bad, stuck)] == [
        "Good: passed",
        "Bad: failed",
        "Stuck: stopped at its time limit",
    ]
    assert ("42" in good, "ZeroDivisionError" in bad, "so far" in stuck) == (True, True, True)
