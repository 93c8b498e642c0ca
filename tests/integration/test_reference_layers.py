"""Compare samples under random settings with the reference implementations of the layers."""

import json

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support import reference_layers
from tests.support.paths import DATA
from tests.support.synthetic import (
    crowd,
    join_numbers,
    make_texture,
    people,
    save,
    write_lines,
    write_records,
)
from tests.support.tolerances import (
    assert_same_cpm_sample,
    assert_same_heatmap_sample,
    assert_same_pixels,
)
from torchpose_data.caffe.formats.cpm_record import MISS_PLANE, read_record_planes
from torchpose_data.caffe.formats.datum import read_datum
from torchpose_data.caffe.formats.mean_file import write_video_means

RESAMPLES = ("caffe", "fast")


def test_reference_cpm_layer_matches_recordings():
    directory = DATA / "golden/cpm"
    unsupported_keys = {"phase", "do_clahe", "gray", "transform_body_joint"}
    cases = json.loads((directory / "cases.json").read_text())
    cases = [case for case in cases if unsupported_keys.isdisjoint(case["params"])]
    assert len(cases) > 15
    for case in cases:
        dataset, index = (
            tpd.CPMLmdbDataset(directory / case["source"], **case["params"]),
            case["index"],
        )
        mask = read_record_planes(read_datum(dataset.source.database.get_value(index)))[MISS_PLANE]
        record = dataset.source_image(index), mask, dataset.metadata(index)
        pixels, label = reference_layers.run_cpm_layer(
            *record, vars(dataset.settings), **case["replay"]
        )
        with np.load(directory / case["expected"]) as expected:
            assert_same_pixels(pixels, expected["pixels"], "caffe")
            assert (np.split(abs(label - expected["label"]), 2)[1] > 1e-3).sum() <= 4


@pytest.mark.parametrize("seed", range(40))
def test_cpm_matches_reference_layer(tmp_path, seed):
    rng = np.random.default_rng(seed)
    size, joint_count = tuple(rng.integers(140, 240, 2).tolist()), (17, 16)[seed % 2]
    joints = crowd(rng, rng.choice([1, 2, 5, 30]), joint_count, size)
    centre = rng.uniform(0.2, 0.8, 2) * size[::-1]
    metadata = people(joints, size, rng.uniform(0.5, 1), centre, ("COCO", "MPI")[seed % 2])
    image, mask = make_texture(rng, *size), np.full(size, 255, np.uint8)
    mask[40:90, 30:100] = 0
    width, height = rng.integers(90, 200, 2).tolist()
    settings = {"crop_size_x": width, "crop_size_y": height, "stride": (8, 4, 3, 16, 2)[seed % 5]}
    settings |= {"sigma": rng.uniform(2, 12), "target_dist": rng.uniform(0.6, 1.2)}
    source = write_records(tmp_path, metadata, image=image, mask=mask)
    replay_params = {"scale": rng.uniform(0.7, 1.5), "degrees": rng.uniform(-180, 180)}
    replay_params |= {"offset": rng.integers(-30, 30, 2), "flip": rng.random() < 0.5}
    expected = reference_layers.run_cpm_layer(image, mask, metadata, settings, **replay_params)
    for resample in RESAMPLES:
        dataset = tpd.CPMLmdbDataset(source, np_in_lmdb=joint_count, resample=resample, **settings)
        assert_same_cpm_sample(dataset.replay(0, **replay_params), *expected, resample)


@pytest.mark.parametrize("seed", range(40))
def test_heatmap_matches_reference_layer(tmp_path, seed):
    rng = np.random.default_rng(seed)
    height, width, cropsize, outsize = rng.integers(70, 160, 4).tolist()
    label_width, label_height = rng.integers(8, 50, 2).tolist()
    settings = {"cropsize": cropsize, "outsize": outsize, "scale": (1, 1 / 128)[seed % 2]}
    settings |= {"label_width": label_width, "label_height": label_height}
    settings |= {"dont_flip_first": seed % 3 > 0, "flip_joint_labels": seed % 5 > 0}
    image, joints = make_texture(rng, height, width), rng.uniform(0, 150, (4 + (seed % 3 > 0), 2))
    save(tmp_path / "frames/2/a.png", image)
    source = write_lines(
        tmp_path / "a.txt", f"frames/2/a.png {join_numbers(joints)} 4.5,40.9,3,30,1 0"
    )
    extras = {}
    if rng.random() < 0.4:
        settings["segmentation"], extras["segmentation"] = (
            True,
            make_texture(rng, height, width)[..., 0],
        )
        save(tmp_path / "segs/frames/2/a.png", extras["segmentation"])
    if rng.random() < 0.4:
        means = [make_texture(rng, *size).astype(np.float32) for size in ((20, 70), (50, 60))]
        settings["meanfile"], extras["mean"] = tmp_path / "means", means[1][2:29, 3:39]
        write_video_means(settings["meanfile"], means)
    corner = [rng.integers(max(side - cropsize, 0) + 1) for side in (width, height)]
    replay_params = {"flip": rng.random() < 0.5, "crop": corner, "degrees": rng.uniform(-90, 90)}
    replay_params["degrees"] *= seed % 4 > 0
    expected = reference_layers.heatmap(image, joints, settings, **replay_params, **extras)
    for resample in RESAMPLES:
        sample = tpd.HeatmapDataset(source, resample=resample, **settings).replay(
            0, **replay_params
        )
        assert_same_heatmap_sample(sample, *expected, resample, settings["scale"])


@pytest.mark.parametrize("seed", range(20))
def test_centernet_matches_reference_layer(tmp_path, seed):
    rng = np.random.default_rng(seed)
    image, stride = make_texture(rng, *rng.integers(40, 300, 2)), (4, 2, 8)[seed % 3]
    crop_size = (rng.integers(10, 25, 2) * 8).tolist()
    boxes = np.sort(rng.random(((0, 1, 5, 300)[seed % 4], 2, 2)), axis=1) * image.shape[1::-1]
    boxes = boxes.astype(np.float32)
    save(tmp_path / "a.png", image)
    source = write_lines(tmp_path / "a.txt", f"a.png {join_numbers(boxes).replace(',', ' ')}")
    pixels, *expected = reference_layers.centernet(image, boxes.astype(float), crop_size, stride)
    for resample in RESAMPLES:
        dataset = tpd.CenterNetDataset(
            source, crop_size=crop_size, stride=stride, resample=resample
        )
        data, centermap, xy_offset, wh, pts_offset, mask = dataset[0]
        np.testing.assert_allclose(data, pixels, atol=(1 if resample == "fast" else 1e-3) / 255)
        for actual, expected_map in zip((centermap, xy_offset, wh, mask), expected, strict=True):
            np.testing.assert_allclose(actual, expected_map, atol=1e-5)
        assert pts_offset.shape == (0, *mask.shape[1:])
