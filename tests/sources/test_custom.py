"""A custom `Source` under `val_images`, `val_fraction` and mixing."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.annotation_files import write_image

JOINTS = np.array([[[10.0, 10, 2], [30, 25, 2]], [[40, 5, 2], [50, 30, 2]]])


class ListSource(tpd.Source):
    skeleton = tpd.Skeleton(["head", "tail"], mirror=[])

    def __init__(self, images, ids=None):
        self._images = images
        self._ids = ids or [None] * len(images)

    def __len__(self):
        return len(self._images)

    def record(self, i):
        return tpd.Record(self._images[i], tpd.Instances(JOINTS), self._ids[i])


def read_pixels(path):
    return cv2.imread(str(path))


@pytest.fixture
def paths(tmp_path):
    return [write_image(tmp_path / f"day/{name}.png", value=n) for n, name in enumerate("abcd")]


def get_image_ids(source, phase, **settings):
    dataset = tpd.TopDownDataset(source, phase=phase, crop_size=32, meta=True, **settings)
    return [dataset[index][1].image_id for index in range(len(dataset))]


@pytest.mark.parametrize(
    ("load", "ids", "names"),
    [
        (str, None, ["b.png", "day/d.png"]),
        (Path.read_bytes, None, [1, 3]),
        (read_pixels, None, [1, "images[3]"]),
        (Path.read_bytes, ["w.jpg", "x.jpg", "y.jpg", "z.jpg"], ["x.jpg", "z.jpg"]),
    ],
)
def test_val_images_selects_records_by_path_id_or_index(paths, load, ids, names):
    source = ListSource(list(map(load, paths)), ids)
    expected = np.repeat(ids or range(4), len(JOINTS)).reshape(2, 2, -1)
    assert get_image_ids(source, "train", val_images=names) == expected[:, 0].ravel().tolist()
    assert get_image_ids(source, "val", val_images=names) == expected[:, 1].ravel().tolist()


def test_val_images_rejects_an_unknown_name(paths):
    with pytest.raises(tpd.DataError, match=r"ListSource has no labelled image 'e\.png'"):
        get_image_ids(ListSource(paths), "val", val_images=["e.png"])


@pytest.mark.parametrize("settings", [{"val_fraction": 0.5}, {"val_images": [1]}])
def test_records_that_share_an_array_stay_in_one_split(settings):
    class SharedImages(ListSource):
        def image_numbers(self):
            return np.arange(len(self)) // 3

    source = SharedImages([np.zeros((40, 60), np.uint8)] * 30)
    train, val = (
        {index // 3 for index in get_image_ids(source, phase, **settings)}
        for phase in ("train", "val")
    )
    assert train.isdisjoint(val)
    assert train | val == set(range(10))


def test_split_keeps_the_instance_selection_of_the_source(paths):
    class SecondInstances(ListSource):
        def labelled_instances(self):
            return np.array([[0, 1], [1, 1], [3, 1]])

    dataset = tpd.TopDownDataset(SecondInstances(paths), val_images=["a.png"])
    assert [dataset.source.instance_id(*item) for item in dataset.items.tolist()] == ["1/1", "3/1"]


def test_source_with_class_names_but_no_ids_can_be_mixed(paths):
    source = ListSource(paths)
    source.class_names = ("cat", "dog")
    annotations = tpd.TopDownDataset([source, ListSource(paths)]).annotations
    assert annotations.class_names == ("cat", "dog", "object")
    assert annotations.category_ids == (1, 2, 3)


def test_mixed_sources_accept_ids_of_any_type(paths):
    sources = [ListSource(paths[:2], [np.int64(5), 6.0]), ListSource(paths[2:], paths[2:])]
    annotations = tpd.TopDownDataset(sources).annotations
    expected = ["0:5", "0:6", f"1:{paths[2]}", f"1:{paths[3]}"]
    assert list(map(annotations.image_id, range(4))) == expected


def test_split_keeps_the_margin_of_derived_boxes(paths):
    class DerivedBoxes(ListSource):
        def record(self, i):
            instances = tpd.Instances(JOINTS, JOINTS[..., :2].reshape(-1, 4))
            return super().record(i)._replace(instances=instances)

        def is_derived_box(self, i, n):
            return i == 1

    source = DerivedBoxes(paths)
    expected = tpd.TopDownDataset(source, phase="val")[len(JOINTS)]
    actual = tpd.TopDownDataset(source, phase="val", val_images=["b.png"])[0]
    assert actual.heatmaps.equal(expected.heatmaps)
