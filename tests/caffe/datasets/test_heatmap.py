"""HeatmapDataset's handling of lines, clusters, joints and mean files."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.synthetic import are_equal, make_texture, save, write_lines
from torchpose_data.caffe.formats.mean_file import write_mean_image, write_video_means

JOINTS = "10,11,20,21,30,31"


@pytest.fixture
def make_dataset(tmp_path):
    """A dataset of these lines. Unless they say otherwise, on one image as large as the crop."""
    save(tmp_path / "a.png", make_texture(np.random.default_rng(0), 48, 48))

    def dataset(*lines, **settings):
        source = write_lines(tmp_path / "list.txt", *lines or [f"a.png {JOINTS}"])
        return tpd.HeatmapDataset(source, **{"cropsize": 48, "outsize": 48} | settings)

    return dataset


def get_positions(dataset, **draws):
    return dataset.inspect(0, **{"flip": False} | draws).joints[0, :, :2].tolist()


@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (True, 0), (True, 2)])
def test_clusters_are_balanced_with_torch_data_loader(make_dataset, shuffle, workers):
    clusters = [7, 2, 7, 7, 40, 7, 2, 7, 7]
    lines = [f"a.png {JOINTS} 0,0,0,0,0 {cluster}" for cluster in clusters]
    dataset = make_dataset(*lines, sample_per_cluster=True, meta=True)
    loader = DataLoader(dataset, batch_size=3, shuffle=shuffle, num_workers=workers)
    rows = torch.cat([meta.image_id for _, meta in loader]).tolist()
    assert Counter(rows) == {1: 3, 6: 3, 4: 6} | dict.fromkeys([0, 2, 3, 5, 7, 8], 1)
    assert shuffle or rows[:9] == [1, 0, 4, 6, 2, 4, 1, 3, 4]


@pytest.mark.parametrize("labelinds", ["1,2,5,6", [5, 6, 1, 2], np.array([1, 2, 5, 6])])
def test_labelinds_preserves_file_order(make_dataset, labelinds):
    dataset = make_dataset(labelinds=labelinds, dont_flip_first=False, multfact=0.5)
    assert get_positions(dataset) == [[5, 5.5], [15, 15.5]]


def test_flip_swaps_consecutive_joints_or_skeleton_pairs(make_dataset):
    unswapped, swapped = [[38, 11], [28, 21], [18, 31]], [[38, 11], [18, 31], [28, 21]]
    assert get_positions(make_dataset(), flip=True) == swapped
    assert get_positions(make_dataset(flip_joint_labels=False), flip=True) == unswapped
    skeleton = tpd.Skeleton(["left_eye", "nose", "right_eye"])
    assert get_positions(make_dataset(skeleton=skeleton), flip=True) == unswapped[::-1]
    assert get_positions(make_dataset(labels="corrected"), flip=True) == [
        [x - 1, y] for x, y in swapped
    ]


def test_small_image_is_padded_right_and_bottom(make_dataset):
    data = make_dataset(cropsize=60, outsize=60).replay(0).data
    assert are_equal(data[:, :48, :48], make_dataset().replay(0).data)
    assert data[:, 48:].max() == data[:, :, 48:].max() == 0


def test_x_scales_with_label_width(make_dataset):
    label = make_dataset("a.png 24,12", label_width=24, label_height=12).replay(0).label[0]
    assert label.shape == (12, 24)
    assert label[3, 12] == label.max() == pytest.approx(4 / (1.5 * np.sqrt(2 * np.pi)))


def test_center_crop_is_deterministic(make_dataset):
    dataset = make_dataset(cropsize=31, random_crop=False)
    assert dataset.inspect(0).draws == {"flip": False, "crop": (8, 8), "degrees": 0}
    with pytest.raises(tpd.ConfigError, match=r"crop: .*\(17, 17\); got \(18, 0\)"):
        dataset.replay(0, crop=(18, 0))


def test_lines_without_segmentation_are_skipped_with_warning(make_dataset, tmp_path):
    lines = f"b.png {JOINTS}", f"a.png {JOINTS}"
    with pytest.raises(tpd.DataError, match="2 of 2 lines have no segmentation"):
        make_dataset(*lines, segmentation=True)
    save(tmp_path / "segs/a.png", np.tile(np.repeat(np.uint8([40, 41]), 24), (48, 1)))
    with pytest.warns(UserWarning, match=r"1 of 2 lines.*first line 1"):
        dataset = make_dataset(*lines, segmentation=True)
    assert (len(dataset), dataset.where(0)[-6:]) == (1, "line 2")
    expected = make_dataset().replay(0).data
    expected[..., 24:] = 0
    assert are_equal(dataset.replay(0).data, expected)
    save(tmp_path / "segs/a.png", np.zeros((40, 48), np.uint8))
    with pytest.raises(tpd.DataError, match=r"line 2.*segs/a.png is not of its image's size"):
        dataset[0]


def test_mean_follows_color_and_scale(make_dataset, tmp_path):
    save(tmp_path / "f/1/a.png", np.full((48, 48, 3), (30, 20, 10), np.uint8))
    write_video_means(tmp_path / "means", [np.full((9, 9, 3), (1, 2, 3), np.float32)])
    make_with_mean = partial(
        make_dataset, f"f/1/a.png {JOINTS} 1,9,1,9,1", meanfile=tmp_path / "means", scale=2
    )
    assert make_with_mean().replay(0).data[:, 5, 5].tolist() == [18, 36, 54]
    assert make_with_mean(color="bgr").replay(0).data[:, 5, 5].tolist() == [54, 36, 18]


@pytest.mark.parametrize(
    ("path", "window", "cause"),
    [
        ("a.png", "1,9,1,9,1", "directory/V/"),
        ("f/2/a.png", "1,9,1,9,1", "video"),
        ("f/0000000011/a.png", "1,9,1,9,1", "video"),
        ("f/1/a.png", "0,0,0,0,0", "window"),
        ("f/1/a.png", "1,11,1,9,1", "window"),
    ],
)
def test_invalid_mean_window_is_rejected(make_dataset, tmp_path, path, window, cause):
    save(tmp_path / path, np.zeros((48, 48, 3), np.uint8))
    write_video_means(tmp_path / "means", [np.ones((9, 9, 3), np.float32)])
    with pytest.raises(tpd.DataError, match=f"list.txt, line 1: .*{cause}"):
        make_dataset(f"{path} {JOINTS} {window}", meanfile=tmp_path / "means")[0]


def test_single_mean_image_is_rejected(make_dataset, tmp_path):
    write_mean_image(tmp_path / "mean", np.full((3, 9, 9), 100.5, np.float32))
    with pytest.raises(tpd.DataError, match="compute_image_mean"):
        make_dataset(meanfile=tmp_path / "mean")


@pytest.mark.parametrize(
    ("joints", "settings", "message"),
    [
        (JOINTS, {"multfact": 0}, "multfact: found 0"),
        (JOINTS, {"multfact": 1e5}, "multfact: gives a coordinate"),
        ("0.2,0.5", {}, "normalized; set multfact"),
        (JOINTS, {"dont_flip_first": False}, "no joint to swap with"),
        (JOINTS, {"labelinds": "1,2,3"}, "numbers, not joints"),
        (JOINTS, {"labelinds": "0,1"}, "from 1 to 6"),
        (JOINTS, {"skeleton": "coco"}, "17 stored joints.*gives 3"),
        ("10,11,20", {}, "line 1.*3 coordinates"),
    ],
)
def test_settings_inconsistent_with_list_are_rejected(make_dataset, joints, settings, message):
    with pytest.raises((tpd.ConfigError, tpd.DataError), match=message):
        make_dataset(f"a.png {joints}", **settings)


def test_windows_list_gives_same_samples(make_dataset, tmp_path):
    expected = make_dataset(phase="val")[0]
    (tmp_path / "root/mes photos").mkdir(parents=True)
    (tmp_path / "a.png").rename(tmp_path / "root/mes photos/é 1.png")
    text = f"\ufeff\r\nmes photos\\é 1.png\t{JOINTS}\r\n\r\nmes photos/é 1.png {JOINTS} 0,0,0,0,0 3"
    (tmp_path / "saved.txt").write_bytes(text.encode())
    dataset = tpd.HeatmapDataset(
        tmp_path / "saved.txt",
        root_img_dir=f"{tmp_path}/root",
        cropsize=48,
        outsize=48,
        phase="val",
    )
    assert are_equal(list(dataset), [expected] * 2)
    assert dataset.where(1).endswith("saved.txt, line 4")
