"""PyTorch's own tests of a backend, which ship in its wheel: all that run on Gloo with no GPU.

Those of subgroups need TEST_RANKS=8.
"""

import inspect
import multiprocessing
import os
import sys
import tempfile
import unittest

import collectix
import pytest
import torch.distributed as dist
from conftest import exit_statuses

RANKS = int(os.environ.get("TEST_RANKS", "3"))
# The tests are switched on by the backend's name.
VARIABLES = {"BACKEND": "gloo", "WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1"}

with pytest.MonkeyPatch.context() as patch:
    for variable in VARIABLES.items():
        patch.setenv(*variable)
    from torch.testing._internal import common_distributed, common_utils
    from torch.testing._internal.distributed import distributed_test

SKIPS = {skip.exit_code: skip.message for skip in common_distributed.TEST_SKIPS.values()}


NEED_GLOO_S_NAME = ["test_get_backend", "test_ddp_logging_data_cpu"]
if "only implemented for GLOO" in inspect.getsource(dist.monitored_barrier):
    NEED_GLOO_S_NAME += ["test_monitored_barrier_gloo", "test_monitored_barrier_gloo_subgroup"]


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    __test__ = False


def can_run(name):
    test = getattr(Suite, name)
    if getattr(test, "__unittest_skip__", False) or getattr(test, "_skipped_reason", None):
        return False
    decorators = inspect.getsource(test).split("def ")[0]
    return "_gpu" not in decorators and name not in NEED_GLOO_S_NAME


@pytest.mark.parametrize("name", list(filter(can_run, unittest.defaultTestLoader.getTestCaseNames(Suite))))
def test_upstream(name, tmp_path, monkeypatch):
    def main(rank):
        # Some tests make more groups, and ask for Gloo by name.
        collectix.replace_gloo()
        # The other end stays open, since a thread of the test listens to the pipe.
        _other_end, pipe = multiprocessing.Pipe()
        try:
            Suite._run(rank, name, str(tmp_path / "store"), pipe)
        except unittest.SkipTest:
            sys.exit(common_distributed.TEST_SKIPS["generic"].exit_code)

    init = dist.init_process_group
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **rest: init("collectix", **rest))
    monkeypatch.setattr(common_utils, "SEED", 0, raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {**os.environ, **VARIABLES})
    common_distributed.initialize_temp_directories()
    statuses = set(exit_statuses(RANKS, main)) - {0}
    assert statuses <= SKIPS.keys()
    if statuses:
        pytest.skip(SKIPS[statuses.pop()])
