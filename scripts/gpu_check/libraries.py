"""Finds the vendors' libraries without collectix's help, so that one which collectix misses is noticed."""

import ctypes.util
import os
import sys
from pathlib import Path

# For each of our variables, where PyTorch's wheels put that library.
BUNDLED = {
    "COLLECTIX_NCCL_LIBRARY": ["nvidia/nccl/lib/libnccl.so.2", "torch/lib/libnccl.so.2"],
    "COLLECTIX_RCCL_LIBRARY": ["torch/lib/librccl.so"],
    "COLLECTIX_HIP_LIBRARY": ["torch/lib/libamdhip64.so"],
}


def named_or_bundled() -> dict[str, str]:
    """Our variables, each with the user's own value or else with PyTorch's copy of that library."""
    found = {}
    for variable, places in BUNDLED.items():
        copies = (Path(folder, place) for folder in sys.path for place in places)
        if path := os.environ.get(variable) or next((copy for copy in copies if copy.exists()), None):
            found[variable] = str(path)
    return found


def is_installed(name: str) -> bool:
    """Whether the system has a library such as `nccl`. A toolkit's unversioned stub does not count."""
    folders = [
        *os.environ.get("LD_LIBRARY_PATH", "").split(":"),
        os.environ.get("ROCM_PATH", "/opt/rocm") + "/lib",
    ]
    is_in_a_folder = any(any(Path(folder).glob(f"lib{name}.so.*")) for folder in folders if folder)
    return is_in_a_folder or ctypes.util.find_library(name) is not None
