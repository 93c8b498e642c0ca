"""Samples and batches behave like ordinary tuples of ordinary tensors."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial
from multiprocessing.reduction import ForkingPickler
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import torchpose_data as tpd
from tests.support.synthetic import are_equal, open_dataset, run_python, write_lines
from torchpose_data.loading import buffers, collation
from torchpose_data.samples import InstanceMeta, get_sample_type

any_workers = pytest.mark.parametrize("workers", [0, 1])


@pytest.fixture
def dataset(source_directory):
    return open_dataset("cpm_lmdb", source_directory, phase="val")


def collate_twice(samples):
    clean, erased = default_collate(samples), default_collate(samples)
    erased.data.zero_()
    return clean, samples


@any_workers
@pytest.mark.parametrize("loader_factory", [DataLoader, tpd.make_loader])
def test_collate_fn_receives_samples_without_shared_memory(dataset, loader_factory, workers):
    batch, samples = next(
        iter(loader_factory(dataset, 3, num_workers=workers, collate_fn=collate_twice))
    )
    expected = [dataset[i] for i in range(3)]
    assert are_equal(batch, default_collate(expected))
    batch.data.zero_()
    assert are_equal(samples, expected)
    assert all(top.untyped_storage().nbytes() == top.nbytes for top in samples[0])


def test_default_collation_makes_no_copy(dataset, monkeypatch):
    monkeypatch.setattr(collation, "_stack_rows", Mock(wraps=collation._stack_rows))
    for wrapped in (dataset, Subset(Subset(dataset, range(5)), [4, 0])):
        next(iter(DataLoader(wrapped, 2)))
    assert collation._stack_rows.call_count == 0
    next(iter(DataLoader(dataset, 2, collate_fn=lambda samples: default_collate(samples))))
    assert collation._stack_rows.call_count == 2


def test_worker_sends_more_samples_than_its_buffer_limit(dataset, monkeypatch):
    monkeypatch.setattr(buffers, "_MAX_SHARED", 3)
    keywords = {"num_workers": 1, "collate_fn": list, "multiprocessing_context": "fork"}
    assert are_equal(next(iter(DataLoader(dataset, len(dataset), **keywords))), list(dataset))


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, ForkingPickler.dumps])
def test_array_is_intact_after_its_tensor_moves_to_shared_memory(dataset, move):
    batches = iter(DataLoader(dataset, 2))
    data = next(batches).data
    array, expected = data.numpy(), data.clone()
    move(data)
    list(batches)
    assert np.array_equal(array, expected)


def test_deleting_dataset_frees_idle_buffers_while_batch_is_retained(source_directory):
    dataset = open_dataset("cpm_lmdb", source_directory)
    batches = list(DataLoader(dataset, 2))
    references = [
        weakref.ref(buffers.get_storage_metadata(batch.data)["array"].base.owner)
        for batch in batches
    ]
    del batches[0], dataset
    gc.collect()
    del batches[0]
    assert [buffer() is None for buffer in references] == [True, True, False, False]


def get_inner_attribute(wrapper, name):
    return getattr(wrapper.inner, name)


class Negated:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return -self.inner[index].data


@pytest.mark.parametrize("forwarder", ["helper", "assigned", "deferred", "no Python"])
def test_wrapper_that_forwards_attributes_is_not_bypassed(dataset, forwarder):
    def get_deferred_method(wrapper, name):
        method = get_inner_attribute(wrapper, name)
        return lambda *arguments: method(*arguments)

    forward = {
        "helper": lambda wrapper, name: get_inner_attribute(wrapper, name),
        "assigned": get_inner_attribute,
        "deferred": get_deferred_method,
        "no Python": staticmethod(partial(getattr, dataset)),
    }[forwarder]
    wrapper = type("Forwarding", (Negated,), {"__getattr__": forward})(dataset)
    for outer in (wrapper, Subset(wrapper, [0, 1])):
        assert are_equal(next(iter(DataLoader(outer, 2)))[1], -dataset[1].data)


@pytest.mark.parametrize("loader_factory", [DataLoader, partial(tpd.make_loader, num_workers=0)])
def test_different_joint_orders_cannot_be_batched(source_directory, tmp_path, loader_factory):
    source = write_lines(tmp_path / "poses.txt", "0.jpg 20,30,40,50")

    def create_dataset(*joints):
        keywords = {"cropsize": 72, "phase": "val", "root_img_dir": source_directory}
        return tpd.HeatmapDataset(source, skeleton=tpd.Skeleton(joints), **keywords)

    first = create_dataset("nose", "paw")
    assert len(list(loader_factory(ConcatDataset([first, create_dataset("nose", "paw")]), 2))) == 1
    with pytest.raises(tpd.ConfigError, match=r"where one has nose, another has paw"):
        list(loader_factory(ConcatDataset([first, create_dataset("paw", "nose")]), 2))


def test_replaced_targets_skip_channel_order_check(dataset):
    first, second = dataset[0], dataset[1]
    buffers.get_storage_metadata(second.label)["channel_order"] = ("paw",)
    assert len(default_collate([first, second._replace(label=second.label.flip(0))]).label) == 2


@pytest.mark.slow
def test_dynamic_sample_type_unpickles_in_another_process(tmp_path):
    sample = get_sample_type(("data", "bins"))(torch.ones(2), torch.tensor([True]))
    assert get_sample_type(("data", "label")) is tpd.Sample
    assert type(pickle.loads(pickle.dumps(sample))) is type(copy.deepcopy(sample)) is type(sample)
    torch.save(sample, tmp_path / "sample")
    code = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False).bins.item())"
    assert run_python(code, tmp_path / "sample") == "True\n"


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float64])
def test_fields_of_any_dtype_are_collated_and_shared(dtype):
    custom_type = get_sample_type(("data", "bins"))
    collation.register_sample_type(custom_type)
    samples = [
        custom_type(torch.ones(1), (torch.arange(40_000) % (i + 2)).to(dtype)) for i in range(2)
    ]
    (batch,) = DataLoader(samples, 2, num_workers=1, multiprocessing_context="fork")
    assert (batch.bins.dtype, batch.bins.is_shared()) == (dtype, False)
    assert are_equal(list(batch.bins), [sample.bins for sample in samples])


def test_instance_meta_collates_numbers_as_tensors_and_text_as_lists():
    metas = [InstanceMeta(i, f"{i}.png", torch.eye(2, 3), np.int64(7 + i), 0.5) for i in range(2)]
    meta = default_collate(metas)
    assert (meta.image_id, meta.instance_id.tolist()) == (["0.png", "1.png"], [7, 8])
    assert (meta.matrix.shape, meta.box_score.dtype) == ((2, 2, 3), torch.float32)
    torch.save(meta.index, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).tolist() == [0, 1]
