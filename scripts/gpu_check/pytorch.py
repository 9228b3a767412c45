"""Runs `programs/training.py` on each of the paths that a GPU tensor can take."""

import importlib.util
import sys

from . import PROGRAMS
from .machine import Gpus
from .steps import Steps

OUR_PATH = {"COLLECTIX_VENDOR": "off", "COLLECTIX_STREAM_WAIT": "0"}
STREAM_WAIT = {"COLLECTIX_VENDOR": "off", "COLLECTIX_STREAM_WAIT": "1"}
LIBRARY = {"COLLECTIX_VENDOR": "required"}

# The library then logs each call that it is given, which shows that a case has not gone around it.
LOG_CALLS = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL"}
LOGGED_CALLS = {
    "ddp": ["AllReduce"],
    "fsdp2": ["AllGather", "ReduceScatter"],
    "wait": ["AllReduce"],
    "tensor_parallel": ["AllReduce"],
}


def check(steps: Steps, gpus: Gpus, why_no_library: str | None) -> str | None:
    """Returns why PyTorch cannot use the GPUs, if it cannot."""
    is_installed = importlib.util.find_spec("torch") is not None
    why_not = why_no_gpu(steps) if is_installed else f"{sys.executable} has no PyTorch"

    def train(name: str, arguments: list[str], variables: dict[str, str], why_not: str | None) -> None:
        if steps.is_due(name, why_not):
            ended = steps.run(gpus.launch([sys.executable, PROGRAMS / "training.py", *arguments]), variables)
            cases = arguments[1:]
            calls = (
                [call for case in cases for call in LOGGED_CALLS[case]] if "NCCL_DEBUG" in variables else []
            )
            expected = [f"{case} is right" for case in cases] + [f"{call}: opCount" for call in calls]
            steps.judge(name, ended, expected=tuple(expected))

    for case in ("ddp", "fsdp2"):
        train(f"torch::{case} on GPU tensors, our path", ["cuda", case], OUR_PATH, why_not)
    for case in LOGGED_CALLS:
        name = f"torch::{case} on GPU tensors, {gpus.library_name}"
        train(name, ["cuda", case], LIBRARY | LOG_CALLS, why_not or why_no_library)
    name = "torch::ddp, fsdp2 and wait on GPU tensors, our path with COLLECTIX_STREAM_WAIT"
    train(name, ["cuda", "ddp", "fsdp2", "wait"], STREAM_WAIT, why_not)
    if why_not and is_installed:
        # This says nothing about GPUs. It shows that the packed wheel and the program work.
        train("torch::training on CPU tensors", ["cpu", "ddp", "fsdp2", "tensor_parallel"], OUR_PATH, None)
    return why_not


def why_no_gpu(steps: Steps) -> str | None:
    name = "torch::import"
    if not steps.is_due(name):
        return "PyTorch was not imported"
    ended = steps.run([sys.executable, "-c", "import torch; print('sees a GPU:', torch.cuda.is_available())"])
    if not steps.judge(name, ended):
        return "PyTorch cannot be imported"
    return None if "sees a GPU: True" in ended.output else "PyTorch sees no GPU"
