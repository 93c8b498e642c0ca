"""`data_dtype="uint8"` on every dataset."""

import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.support.synthetic import are_equal, open_dataset


def test_bytes_are_the_unnormalised_pixels(open_any_dataset):
    floats, raw = open_any_dataset(phase="val"), open_any_dataset(phase="val", data_dtype="uint8")
    assert raw[1].data.dtype == torch.uint8
    expected = floats.painter.pixels(floats[1].data.numpy()).astype(int)
    assert np.abs(raw.painter.pixels(raw[1].data.numpy()) - expected).max() <= 1  # ties
    assert are_equal(raw[1][1:], floats[1][1:])


def test_loader_keeps_bytes_on_its_device(open_any_dataset):
    dataset = open_any_dataset(phase="val", data_dtype="uint8")
    options = {"device": "cpu", "dtype": "bfloat16", "channels_last": True, "shuffle": False}
    batch = next(iter(tpd.make_loader(dataset, batch_size=2, num_workers=0, **options)))
    assert batch.data.dtype == torch.uint8
    assert batch.data.is_contiguous(memory_format=torch.channels_last)
    assert are_equal(batch.data[1], dataset[1].data)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("top_down", {"pixel_mean": 0.5}, "pixel_mean or pixel_std would have no effect"),
        ("datum", {"scale": 2}, "scale would have no effect"),
        ("single", {"put_gaussian": True}, "plane with a Gaussian"),
    ],
)
def test_settings_that_need_floats_are_rejected(source_directory, kind, settings, message):
    with pytest.raises(tpd.ConfigError, match=message):
        open_dataset(kind, source_directory, data_dtype="uint8", **settings)
