"""Runs `programs/training.py` and `programs/calls.py` on each of the paths that a GPU tensor can take."""

import importlib.util
import sys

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

# The cases of `calls.py` that need no GPU.
CALLS = ["collectives", "types", "views", "messages", "dropped", "futures", "mismatch"]


def check(steps: Steps, gpus: Gpus, why_no_library: str | None) -> str | None:
    """Returns why PyTorch cannot use the GPUs, if it cannot."""
    is_installed = importlib.util.find_spec("torch") is not None
    why_not = why_no_gpu(steps) if is_installed else f"{sys.executable} has no PyTorch"

    def run(
        name: str, program: str, arguments: list[str], variables: dict[str, str], why_not: str | None
    ) -> None:
        if steps.is_due(name, why_not):
            command = [sys.executable, "-B", "-m", f"gpu_check.programs.{program}", *arguments]
            ended = steps.run(gpus.launch(command), variables)
            cases = arguments[1:]
            calls = (
                [call for case in cases for call in LOGGED_CALLS[case]] if "NCCL_DEBUG" in variables else []
            )
            expected = [f"{case} is right" for case in cases] + [f"{call}: opCount" for call in calls]
            steps.judge(name, ended, expected=tuple(expected))

    for case in ("ddp", "compressed", "fsdp2"):
        run(f"torch::{case} on GPU tensors, our path", "training", ["cuda", case], OUR_PATH, why_not)
    for case in LOGGED_CALLS:
        name = f"torch::{case} on GPU tensors, {gpus.library_name}"
        run(name, "training", ["cuda", case], LIBRARY | LOG_CALLS, why_not or why_no_library)
    name = "torch::ddp, fsdp2 and wait on GPU tensors, our path with COLLECTIX_STREAM_WAIT"
    run(name, "training", ["cuda", "ddp", "fsdp2", "wait"], STREAM_WAIT, why_not)
    for path, variables, why_not_here in [
        ("our path", OUR_PATH, why_not),
        ("our path with COLLECTIX_STREAM_WAIT", STREAM_WAIT, why_not),
        (gpus.library_name, LIBRARY, why_not or why_no_library),
    ]:
        name = f"torch::calls on GPU tensors, {path}"
        run(name, "calls", ["cuda", *CALLS, "capture"], variables, why_not_here)
    if why_not and is_installed:
        # These say nothing about GPUs. They show that the packed wheel and the programs work.
        cases = ["ddp", "compressed", "fsdp2", "tensor_parallel"]
        run("torch::training on CPU tensors", "training", ["cpu", *cases], OUR_PATH, None)
        run("torch::calls on CPU tensors", "calls", ["cpu", *CALLS], OUR_PATH, None)
    return why_not


def why_no_gpu(steps: Steps) -> str | None:
    name = "torch::import"
    if not steps.is_due(name):
        return "PyTorch was not imported"
    ended = steps.run([sys.executable, "-c", "import torch; print('sees a GPU:', torch.cuda.is_available())"])
    if not steps.judge(name, ended):
        return "PyTorch cannot be imported"
    return None if "sees a GPU: True" in ended.output else "PyTorch sees no GPU"
