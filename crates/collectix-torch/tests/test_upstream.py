"""A part of PyTorch's own tests of a backend, which ship in its wheel."""

import multiprocessing
import os
import tempfile

import pytest
import torch.distributed as dist
from conftest import fork

RANKS = 3
# They are switched on by the backend's name.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS))

from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend  # noqa: E402

del os.environ["BACKEND"], os.environ["WORLD_SIZE"]
TestDistBackend.__test__ = False

NAMES = [
    "all_gather",
    "all_gather_coalesced_simple",
    "all_gather_object_default_pg",
    "all_reduce_coalesced_sum",
    "all_reduce_max",
    "all_reduce_sum_async",
    "all_reduce_sum_complex",
    "barrier",
    "batch_isend_irecv_gloo",
    "batch_isend_irecv_gloo_tags",
    "broadcast",
    "destroy_full_group",
    "gather",
    "gather_object",
    "irecv",
    "isend",
    "monitored_barrier_gloo",
    "reduce_sum",
    "scatter",
    "scatter_object_list",
    "send_recv_any_source",
    "send_recv_with_tag",
    "sparse_all_reduce_sum",
    "DistributedDataParallelCPU",
]


@pytest.mark.parametrize("name", NAMES)
def test_upstream(name, tmp_path, monkeypatch):
    class Case(TestDistBackend, DistributedTest._DistTestBase):
        pass

    init = dist.init_process_group
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **rest: init("collectix", **rest))
    monkeypatch.setattr(common_utils, "SEED", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {**os.environ, "BACKEND": "gloo", "WORLD_SIZE": str(RANKS)})
    common_distributed.initialize_temp_directories()
    fork(
        RANKS,
        lambda rank: Case._run(rank, f"test_{name}", str(tmp_path / "store"), multiprocessing.Pipe()[0]),
    )
