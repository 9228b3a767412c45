"""Finds the line of the user's program that made a call, for errors and flight records."""

import functools
import os
import sys
from pathlib import Path

import torch

from ._native import Line

_LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))

_line = functools.cache(Line)


def calling_line() -> Line:
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return _line(frame.f_code.co_filename, frame.f_lineno or 0)
