"""What the machine has, by `collectix doctor` and by a search of our own, and how ranks are started on it."""

import os
import re
from dataclasses import dataclass

from . import COLLECTIX, libraries
from .process import Command
from .steps import Steps

LIBRARY_OF = {"cuda": "NCCL", "hip": "RCCL"}

# Ranks that share a GPU pose as separate hosts, so their data must go over sockets. NCCL would otherwise
# prefer an interface that may lead nowhere, InfiniBand, or NVLink between hosts.
SHARED_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}


@dataclass(frozen=True)
class Gpus:
    # "cuda" or "hip".
    vendor: str
    count: int
    driver_path: str
    # Whether the collective library is installed, even if collectix cannot load it.
    has_library: bool
    # Empty if collectix cannot load it, and then the next field says why.
    library_path: str
    why_no_library: str | None

    @property
    def library_name(self) -> str:
        return LIBRARY_OF[self.vendor]

    def launch(self, command: Command, ranks: int = 2) -> Command:
        """The command that runs `command` as each rank of a job."""
        # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own.
        pose = ["sh", "-c", 'NCCL_HOSTID=rank-$RANK exec "$@"', "sh"] if self.count < ranks else []
        return [COLLECTIX, "run", "-n", str(ranks), "--no-prefix", "--", *pose, *command]


def survey(steps: Steps) -> Gpus | None:
    """Chooses the GPUs, and points every later step at them. With none, the check has failed."""
    steps.variables |= libraries.named_or_bundled()
    doctor = steps.run([COLLECTIX, "doctor"])
    sections = {vendor: section_of(doctor.output, vendor.upper()) for vendor in LIBRARY_OF}
    usable = [vendor for vendor, section in sections.items() if f"  {vendor}:0 " in section]
    if wanted := os.environ.get("TEST_DEVICE"):
        usable = [vendor for vendor in usable if vendor == wanted]
    for vendor in usable or sections:
        print(vendor.upper(), sections[vendor].rstrip(), sep="\n")
    steps.judge("collectix doctor", doctor)

    if wanted != "hip" and "cuda" not in usable and libraries.is_installed("cuda"):
        steps.report.failed("the CUDA driver", "it is present and unused: collectix finds no device with it")
    if not usable:
        steps.report.failed("the GPUs", "there is none to test; the lines above say why")
        return None
    for other in usable[1:]:
        steps.report.skipped(f"the {other} devices", f"a run tests one vendor; set TEST_DEVICE={other}")

    gpus = describe(usable[0], sections[usable[0]], steps.variables)
    defaults = {"NCCL_DEBUG": "WARN", "GLOO_SOCKET_IFNAME": "lo", **(SHARED_GPU if gpus.count == 1 else {})}
    steps.variables |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    steps.variables["TEST_DEVICE"] = gpus.vendor
    return gpus


def section_of(doctor: str, title: str) -> str:
    return doctor.partition(f"\n{title}\n")[2].partition("\n\n")[0]


def describe(vendor: str, section: str, variables: dict[str, str]) -> Gpus:
    facts = dict(re.findall(r"^  (\S+) +(.*)", section, re.MULTILINE))
    name, finding = LIBRARY_OF[vendor], facts.get("collectives", "")
    loaded = re.match(rf"{name} \S+ \((.*)\)$", finding)
    is_present = f"COLLECTIX_{name}_LIBRARY" in variables or libraries.is_installed(name.lower())
    return Gpus(
        vendor=vendor,
        count=int(facts["devices"]),
        driver_path=facts["library"],
        has_library=is_present or loaded is not None,
        library_path=loaded[1] if loaded else "",
        why_no_library=None if loaded else f"collectix has not loaded {name}",
    )
