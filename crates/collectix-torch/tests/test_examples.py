"""The examples, under torchrun as their docstrings say."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


def losses(example, *arguments):
    """The lines that report a loss, and those losses."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher, EXAMPLES / f"torch_{example}.py", *arguments]
    # Gloo's threads sometimes abort the process as it exits, after it has printed its losses.
    done = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, timeout=600, check="gloo" not in arguments
    )
    lines = [line for line in done.stdout.splitlines() if "  loss " in line]
    return lines, [float(line.split()[-1]) for line in lines]


def test_ddp_learns():
    _, values = losses("ddp")
    assert values[-1] < values[0] / 10


@pytest.mark.parametrize(
    ("example", "package"),
    [("trainer", "transformers"), ("accelerate", "accelerate"), ("lightning", "lightning")],
)
def test_a_framework_reaches_gloo_s_loss(example, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    (lines, ours), (_, gloo_s) = losses(example), losses(example, "gloo")
    print(*lines, sep="\n")
    assert len(lines) == 3 and all("on 2 ranks" in line for line in lines)
    assert ours == pytest.approx(gloo_s, rel=1e-5) and ours[-1] < ours[0]


def test_the_guide_shows_the_ddp_example():
    program = (EXAMPLES / "torch_ddp.py").read_text().rpartition('"""')[2].lstrip()
    assert f"```python\n{program}```" in (EXAMPLES.parent / "docs/guides/from-gloo.md").read_text()
