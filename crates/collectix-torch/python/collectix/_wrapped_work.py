"""Makes `is_success()` and `exception()` true of our works on PyTorch 2.16 and later.

There a caller gets a C++ wrapper around our work. The wrapper forwards every method but these two, which
report success whatever has happened, and a backend that is written in Python cannot tell it otherwise. So
they are replaced on PyTorch's class. For the work of any other backend, the replacements call the originals.
"""

import functools
from collections.abc import Callable

import torch.distributed as dist

from ._work import behind


@functools.cache
def forward_status_methods() -> None:
    for name in ("is_success", "exception"):
        setattr(dist.Work, name, _forwarding(name, getattr(dist.Work, name)))


def _forwarding(name: str, original: Callable[[dist.Work], object]) -> Callable[[dist.Work], object]:
    @functools.wraps(original)
    def method(wrapper: dist.Work) -> object:
        ours = behind(wrapper)
        return original(wrapper) if ours is None else getattr(ours, name)()

    return method
