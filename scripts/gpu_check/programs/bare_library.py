"""Sums over two ranks with NCCL or RCCL alone, to learn whether this machine allows that at all.

usage: bare_library.py cuda|hip DRIVER LIBRARY   (as each of two ranks on the first GPU)

If the library fails or hangs, a line that starts with `REFUSED:` says how. Any other failure is a
fault of this program.
"""

import ctypes
import os
import sys
import tempfile
import threading
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import NoReturn

PATIENCE_SECONDS = 20
IN_PROGRESS, UINT32, SUM = 7, 3, 0
HIP_TO_DEVICE, HIP_TO_HOST = 1, 2
BYTES = c_size_t(4)


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """`ncclConfig_t` as version 2.18 has it, with the fields that stay unset in arrays."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("before_name", c_int * 3),
        ("net_name", c_char_p),
        ("after_name", c_int * 2),
    )


class DeviceWord:
    """One 32-bit number on the first GPU."""

    def __init__(self, vendor: str, driver: str, value: int) -> None:
        self.driver, self.is_cuda, self.address = ctypes.CDLL(driver), vendor == "cuda", c_void_p()
        if self.is_cuda:
            context = c_void_p()
            self.call("cuInit", 0)
            self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
            self.call("cuCtxSetCurrent", context)
            self.call("cuMemAlloc_v2", byref(self.address), BYTES)
            self.call("cuMemcpy", self.address, byref(c_uint(value)), BYTES)
        else:
            self.call("hipMalloc", byref(self.address), BYTES)
            self.call("hipMemcpy", self.address, byref(c_uint(value)), BYTES, HIP_TO_DEVICE)

    def read(self) -> int:
        """Waits for the default stream."""
        value = c_uint()
        if self.is_cuda:
            self.call("cuMemcpy", byref(value), self.address, BYTES)
        else:
            self.call("hipMemcpy", byref(value), self.address, BYTES, HIP_TO_HOST)
        return value.value

    def call(self, function: str, *arguments: object) -> None:
        if status := self.driver[function](*arguments):
            raise RuntimeError(f"{function} returned {status}")


class Library:
    def __init__(self, path: str) -> None:
        self.functions, self.communicator = ctypes.CDLL(path), c_void_p()
        self.functions.ncclGetLastError.restype = c_char_p

    def call(self, function: str, *arguments: object) -> None:
        """Calls a function, and waits until the communicator has finished it."""
        status = c_int(self.functions[function](*arguments))
        while status.value == IN_PROGRESS:
            time.sleep(0.001)
            self.functions.ncclCommGetAsyncError(self.communicator, byref(status))
        if status.value:
            detail = self.functions.ncclGetLastError(None).decode(errors="replace").strip()
            refuse(f"{function} returned {status.value} ({detail})")


def refuse(reason: str) -> NoReturn:
    print(f"REFUSED: {reason}", flush=True)
    os._exit(1)


def share_id(library: Library, rank: int) -> UniqueId:
    file = Path(tempfile.gettempdir(), f"collectix-nccl-id-{os.getppid()}-{os.environ['MASTER_PORT']}")
    unique_id = UniqueId()
    if rank == 0:
        library.call("ncclGetUniqueId", byref(unique_id))
        draft = file.with_suffix(".draft")
        draft.write_bytes(bytes(unique_id))
        draft.rename(file)
    else:
        while not file.exists():
            time.sleep(0.01)
        unique_id = UniqueId.from_buffer_copy(file.read_bytes())
        file.unlink()
    return unique_id


def main() -> None:
    vendor, driver, path = sys.argv[1:]
    rank, unset = int(os.environ["RANK"]), -(1 << 31)
    word, library = DeviceWord(vendor, driver, rank + 1), Library(path)
    config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21800, 0, (unset,) * 3, None, (unset,) * 2)
    unique_id = share_id(library, rank)

    watchdog = threading.Timer(PATIENCE_SECONDS, refuse, [f"it hangs for {PATIENCE_SECONDS} s"])
    watchdog.daemon = True
    watchdog.start()
    library.call("ncclCommInitRankConfig", byref(library.communicator), 2, unique_id, rank, byref(config))
    library.call(
        "ncclAllReduce", word.address, word.address, c_size_t(1), UINT32, SUM, library.communicator, None
    )
    if (found := word.read()) != 3:
        refuse(f"it makes {found} of 1 + 2")
    # The peer may still need this rank's connections, and an orderly end could hang for reasons of its own.
    time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    main()
