import pickle

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.datum_message import Datum
from tests.support.synthetic import serialize_datum
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb
from torchpose_data.caffe.formats.mean_file import write_mean_image
from torchpose_data.loading.batching import Request, make_batch

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 3, 20, 36), np.uint8)
MEAN = np.random.default_rng(1).uniform(0, 255, IMAGES.shape[1:]).astype(np.float32)


def encode_png(planes, label=0):
    data = cv2.imencode(".png", planes.transpose(1, 2, 0))[1].tobytes()
    return Datum(data=data, label=label, encoded=True).SerializeToString()


def encode_floats(planes, label=0):
    return serialize_datum(planes.astype(np.float32), label)


@pytest.fixture
def make_dataset(tmp_path):
    def make_dataset(records=None, kind=serialize_datum, **settings):
        source = tmp_path / f"lmdb{len(list(tmp_path.iterdir()))}"
        write_lmdb(source, records or [kind(image, n - 1) for n, image in enumerate(IMAGES)])
        return tpd.DatumLmdbDataset(source, **settings)

    return make_dataset


@pytest.fixture
def mean_file(tmp_path):
    write_mean_image(tmp_path / "mean.binaryproto", MEAN)
    return tmp_path / "mean.binaryproto"


@pytest.mark.parametrize("kind", [serialize_datum, encode_floats, encode_png])
def test_records_round_trip(make_dataset, kind):
    dataset = pickle.loads(pickle.dumps(make_dataset(kind=kind)))
    ((data, label),) = DataLoader(dataset, batch_size=4)
    assert (data.dtype, label.dtype) == (torch.float32, torch.int64)
    assert np.array_equal(data, IMAGES)
    assert label.tolist() == [-1, 0, 1, 2]
    assert np.array_equal(dataset.source_image(-1), IMAGES[3].transpose(1, 2, 0))


@pytest.mark.parametrize("channels", [1, 2, 6])
def test_any_channel_count_is_supported(make_dataset, channels):
    planes = IMAGES.reshape(12, 20, 36)[:channels]
    dataset = make_dataset([serialize_datum(planes)], mean_value=range(channels))
    assert np.array_equal(dataset[0].data, planes - np.arange(channels)[:, None, None])
    assert dataset.source_image(0).shape == (20, 36, 3)
    packed = make_batch([Request(dataset, 0, 0)], defer_normalization=True)
    assert torch.equal(packed.normalize().data[0], dataset[0].data)


def test_extreme_floats_are_not_interpolated(make_dataset):
    planes = np.array([[[3e38, -3e38, 1e-30], [1e-40, 1e20, 1]]], np.float32)
    assert np.array_equal(make_dataset([encode_floats(planes)])[0].data, planes)


@pytest.mark.parametrize("color", ["bgr", "rgb"])
def test_mean_is_cropped_and_mirrored_with_image(make_dataset, mean_file, color):
    dataset = make_dataset(crop_size=16, mean_file=mean_file, scale=0.5, color=color)
    expected = ((IMAGES[1] - MEAN) * 0.5)[:, 3:19, 7:23][..., ::-1]
    data = dataset.replay(1, crop=(7, 3), flip=True).data
    assert np.array_equal(data, expected[::-1] if color == "rgb" else expected)


def test_mean_value_uses_stored_order_and_pixel_mean_output_order(make_dataset):
    numbers = np.array([0.1, 0.2, 0.4])
    caffe_style = make_dataset(color="rgb", mean_value=numbers[::-1] * 255, scale=1 / 255)[0].data
    assert np.allclose(caffe_style, IMAGES[0, ::-1] / 255 - numbers[:, None, None], atol=1e-6)
    assert np.allclose(
        caffe_style, make_dataset(color="rgb", pixel_mean=numbers)[0].data, atol=1e-6
    )


@pytest.mark.parametrize(
    ("phase", "corners", "flips"),
    [
        ("train", {(x, y) for x in range(18) for y in range(2)}, {False, True}),
        ("test", {(8, 0)}, {False, True}),
        ("val", {(8, 0)}, {False}),
    ],
)
def test_random_parameters_by_phase(make_dataset, phase, corners, flips):
    dataset = make_dataset(crop_size=19, mirror=True, phase=phase)
    torch.manual_seed(0)
    draws = [dataset.inspect(0).draws for _ in range(400)]
    assert {parameters["crop"] for parameters in draws} == corners
    assert {parameters["flip"] for parameters in draws} == flips


def test_matrix_maps_source_pixel_to_output(make_dataset):
    inspection = make_dataset(crop_size=16).inspect(2, crop=(5, 1), flip=True)
    x, y = (inspection.matrix @ [9, 4, 1]).astype(int)
    assert inspection.sample.data[:, y, x].tolist() == IMAGES[2, :, 4, 9].tolist()


@pytest.mark.parametrize("channels", [1, 3])
def test_augment_precedes_mean_value(make_dataset, channels):
    planes = IMAGES[0, :channels]
    dataset = make_dataset(
        [serialize_datum(planes)], augment=[{"InvertImg": {"p": 1}}], mean_value=5
    )
    assert np.array_equal(dataset[0].data, 250.0 - planes)


def test_augment_precedes_mean_file(make_dataset, mean_file):
    dataset = make_dataset(augment=[{"InvertImg": {"p": 1}}], mean_file=mean_file, scale=2)
    expected = (255 - IMAGES[0] - MEAN) * 2
    assert np.array_equal(dataset.replay(0, flip=True).data, expected[..., ::-1])


def test_cache_key_includes_forced_color(make_dataset, tmp_path):
    source = make_dataset(kind=encode_png).settings.source
    for settings in 2 * [{}, {"force_gray": True}]:
        cached = tpd.DatumLmdbDataset(source, cache_dir=tmp_path / "cache", **settings)
        assert torch.equal(cached[1].data, tpd.DatumLmdbDataset(source, **settings)[1].data)


def test_force_color_accepts_gray_and_color_records(make_dataset):
    records = [encode_png(IMAGES[0]), encode_png(IMAGES[1, :1])]
    with pytest.raises(tpd.DataError, match=r"key 0000001: .*force_color"):
        make_dataset(records)[1]
    assert np.array_equal(make_dataset(records, force_color=True)[1].data, IMAGES[1, [0, 0, 0]])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (serialize_datum(IMAGES[0])[:-99], "not a Caffe Datum"),
        (serialize_datum(IMAGES[0, :, :9]), "smaller than crop_size"),
        (encode_floats(IMAGES[0] * np.nan), "NaN"),
        (Datum(data=b"text", encoded=True).SerializeToString(), "not an image"),
        (Datum(encoded=True).SerializeToString(), "not an image"),
        (encode_png(IMAGES[0].astype(np.uint16)), "uint16"),
        (b"", "holds 0 values"),
    ],
    ids=range(7),
)
def test_invalid_record_error_names_key(make_dataset, record, message):
    with pytest.raises(tpd.DataError, match=f"key 0000001: .*{message}"):
        make_dataset([serialize_datum(IMAGES[0]), record], crop_size=16)[1]
    with pytest.raises(tpd.DataError, match=f"key 0000000: .*{message}"):
        make_dataset([record], crop_size=16)


def test_mean_size_mismatch_is_rejected_on_open(make_dataset, mean_file):
    with pytest.raises(tpd.DataError, match=r"3 x 9 x 36 .*mean_file is \(3, 20, 36\)"):
        make_dataset([serialize_datum(IMAGES[0, :, :9])], mean_file=mean_file)


@pytest.mark.parametrize(
    "settings",
    [
        {"mean_value": [1, 2]},
        {"mean_value": 1, "mean_file": "mean"},
        {"force_color": True, "force_gray": True},
        {"scale": 0},
        {"scale": 2, "pixel_std": 0.5},
        {"augment": [{"InvertImg": {}}]},
    ],
)
def test_inapplicable_settings_are_rejected(make_dataset, settings):
    with pytest.raises(tpd.ConfigError, match=next(iter(settings))):
        make_dataset(kind=encode_floats, **settings)


def test_force_gray_on_raw_records_warns(make_dataset):
    with pytest.warns(UserWarning, match="force_gray does nothing"):
        assert make_dataset(force_gray=True)[0].data.shape == (3, 20, 36)


@pytest.mark.parametrize("progressive", [0, 1])
def test_corrupt_jpeg_is_rejected(make_dataset, progressive):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    valid = cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_PROGRESSIVE, progressive])[1].tobytes()
    corrupt = valid[:-3000] + valid[-1500:]
    assert cv2.imdecode(np.frombuffer(corrupt, np.uint8), cv2.IMREAD_COLOR) is not None
    records = [Datum(data=data, encoded=True).SerializeToString() for data in (valid, corrupt)]
    dataset = make_dataset(records)
    with pytest.raises(tpd.DataError, match="damaged"):
        dataset[1]
