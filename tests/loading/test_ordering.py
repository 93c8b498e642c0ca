"""Sharding over ranks: as arithmetic, and under torchrun with DDP, Lightning and Accelerate."""

import itertools
import os
import socket
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from tests.support.loaders import (
    get_indices,
    sort_samples_by_index,
    take_batches,
)
from tests.support.paths import ROOT
from tests.support.synthetic import COUNT, are_equal, linux_only, open_dataset
from torchpose_data.loading.loader import make_loader
from torchpose_data.loading.ordering import BatchOrder, Cursor

create_loader = partial(make_loader, num_workers=0)


def skip_without(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.mark.parametrize(("training", "drop_last"), [(True, False), (True, True), (False, False)])
def test_shards_are_disjoint_and_complete_with_equal_step_counts(training, drop_last):
    for size, batch, ranks in itertools.product(range(1, 30), range(1, 5), range(1, 5)):
        if size < (batch * ranks if drop_last else ranks * training):
            continue
        settings = (size, batch, 0, training, drop_last, False, training)
        orders = [BatchOrder(*settings, rank, ranks) for rank in range(ranks)]
        shards = [[step.indices for step in order.iterate_steps(Cursor(1, 0))] for order in orders]
        sample_indices = [index for shard in shards for step in shard for index in step]
        omitted_count = size % (batch * ranks) if drop_last or (training and batch == 1) else 0
        assert len(sample_indices) == len(set(sample_indices)) == size - omitted_count
        assert [*map(len, shards)] == [*map(len, orders)]
        assert all(0 < len(step) <= batch for shard in shards for step in shard)
        if training or (batch > 1 and size >= ranks):
            assert len({*map(len, shards)}) == 1


def test_batch_size_one_warns_of_omitted_samples(source_directory):
    with pytest.warns(UserWarning, match="1 of 7 samples are omitted"):
        assert (
            len(list(create_loader(open_dataset("datum", source_directory), rank=0, world_size=2)))
            == 3
        )


def test_endless_ranks_shard_the_single_rank_stream(source_directory):
    endless = partial(create_loader, open_dataset("datum", source_directory), endless=True)
    shards = [take_batches(endless(2, rank=rank, world_size=2), 6) for rank in range(2)]
    for global_batch, *parts in zip(take_batches(endless(4), 6), *shards, strict=True):
        assert are_equal(
            [global_batch.data[0::2], global_batch.data[1::2]], [part.data for part in parts]
        )


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(
    "framework",
    [
        "ddp",
        *(pytest.param(name, marks=skip_without(name)) for name in ("lightning", "accelerate")),
    ],
)
def test_two_torchrun_ranks_cover_each_epoch_once(source_directory, tmp_path, framework):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    module = ["--module", "tests.support.ranks_script"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    result = subprocess.run(
        [*torchrun, *address, *module, framework, source_directory, tmp_path],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    ranks = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2)]
    assert are_equal(ranks[0]["weights"], ranks[1]["weights"])
    assert [len(rank["train"]) for rank in ranks] == [4, 4]
    reference = create_loader(open_dataset("cpm_lmdb", source_directory, meta=True))
    for steps in (slice(0, 2), slice(2, 4)):
        batches = ranks[0]["train"][steps] + ranks[1]["train"][steps]
        assert sum(map(len, get_indices(batches))) == COUNT
        assert are_equal(sort_samples_by_index(batches), sort_samples_by_index(reference))
    assert [get_indices(rank["val"]) for rank in ranks] == [[[0], [2], [4], [6]], [[1], [3], [5]]]
