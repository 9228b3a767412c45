"""The runner in the folder that `scripts/check-gpu --pack` makes. It uses only the standard library.

Its verdict rests on three rules:

- A step passes only if it ran to its end. One that cannot run here is skipped, with the reason.
- Every step is a process with a time limit, so a hang or a crash loses only that step.
- A driver or a collective library that is installed must have been used by a test that passed.
"""

from pathlib import Path

PACK = Path(__file__).parent.parent
PROGRAMS = Path(__file__).parent / "programs"
COLLECTIX = PACK / "bin" / "collectix"
