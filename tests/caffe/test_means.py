import numpy as np
import pytest
from typer.testing import CliRunner

import torchpose_data as tpd
from tests.support.real_caffe import run
from tests.support.synthetic import save, serialize_datum, write_lines, write_sources
from torchpose_data.caffe import means
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb
from torchpose_data.caffe.formats.mean_file import read_mean_image, read_video_means
from torchpose_data.cli.main import app

IMAGES = np.random.default_rng(0).integers(0, 256, (7, 3, 12, 16), np.uint8)


def write_database(directory, images=IMAGES):
    write_lmdb(directory / "lmdb", map(serialize_datum, images))
    return directory / "lmdb"


def write_pose_list(directory, *lines):
    """Each line is a video, a mean window and a BGR image."""
    for n, (video, _, image) in enumerate(lines):
        save(directory / f"frames/{video}/{n}.png", image)
    rows = (f"frames/{v}/{n}.png 3,4 {window},1 0" for n, (v, window, _) in enumerate(lines))
    return write_lines(directory / "poses.txt", *rows)


@pytest.mark.parametrize("options", [[], ["--gray"], ["--encoded"]])
def test_mean_file_equals_compute_image_mean(caffe_bin, tmp_path, options):
    for n, image in enumerate(IMAGES):
        save(tmp_path / f"{n}.png", image.transpose(1, 2, 0))
    write_lines(tmp_path / "list.txt", *(f"{n}.png 0" for n in range(len(IMAGES))))
    run(caffe_bin / "convert_imageset", *options, "./", "list.txt", "lmdb", cwd=tmp_path)
    run(caffe_bin / "compute_image_mean", "lmdb", "expected", cwd=tmp_path)
    tpd.compute_mean(tmp_path / "lmdb", tmp_path / "actual", show=False)
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()


@pytest.mark.parametrize("images", [IMAGES, np.float32(IMAGES) * -0.25])
def test_partial_sums_give_overall_mean(tmp_path, monkeypatch, images):
    monkeypatch.setattr(means, "_BYTES_PER_TASK", 3 * IMAGES[0].size)
    mean = tpd.compute_mean(write_database(tmp_path, images), show=False)
    assert np.array_equal(mean, images.mean(axis=0, dtype=float).astype(np.float32))


def test_experiment_computes_its_missing_mean_file(tmp_path):
    dataset = {"type": "DatumLmdbDataset", "source": write_database(tmp_path), "crop_size": 8}
    experiment = tpd.experiment_from({"dataset": dataset | {"mean_file": "mean"}}, tmp_path)
    tpd.compute_mean(experiment, tmp_path / "mean", show=False)
    crops = [sample.data for sample in experiment.dataset("val")]
    assert np.abs(np.mean(crops, axis=0)).max() < 1e-4


def test_records_of_different_sizes_are_rejected(tmp_path):
    source = write_database(tmp_path, [IMAGES[0], IMAGES[1, :, 1:]])
    with pytest.raises(tpd.DataError, match=r"key 0000001: .*3 x 11 x 16.*mean_value"):
        tpd.compute_mean(source, tmp_path / "mean", show=False)
    assert [path.name for path in tmp_path.iterdir()] == ["lmdb"]


def test_per_video_mean_is_computed_and_subtracted(tmp_path):
    frames = IMAGES.transpose(0, 2, 3, 1)[:, :, :12]
    source = write_pose_list(
        tmp_path, *((1 + 2 * (n % 2), "1,13,1,13", f) for n, f in enumerate(frames))
    )
    tpd.compute_mean(source, tmp_path / "mean", show=False)
    first, absent, third = read_video_means(tmp_path / "mean")
    assert np.allclose(first, frames[::2].mean(axis=0)[..., ::-1])
    assert np.allclose(third, frames[1::2].mean(axis=0)[..., ::-1])
    assert absent.shape == (1, 1, 3)
    size = {"cropsize": 12, "outsize": 12, "phase": "val"}
    dataset = tpd.HeatmapDataset(source, meanfile=tmp_path / "mean", **size)
    assert np.abs(np.mean([dataset[n].data for n in (1, 3, 5)], axis=0)).max() < 1e-4


def test_images_are_averaged_within_their_windows(tmp_path):
    dark, light = (np.full((8, 8, 3), level, np.uint8) for level in (10, 40))
    source = write_pose_list(tmp_path, (1, "1,3,1,2", dark), (1, "2,4,1,3", light))
    (mean,) = tpd.compute_mean(source, show=False)
    assert mean[..., 0].tolist() == [[10, 25, 40], [30, 40, 40]]  # 30: their average colour


@pytest.mark.parametrize(
    ("video", "window", "message"),
    [
        (1, "0,0,0,0", r"1,width\+1"),
        ("a", "1,9,1,9", "directory/V/"),
        (10**9, "1,9,1,9", "2 GiB"),
        (1, "1,900000,1,900000", "2 GiB"),
    ],
)
def test_invalid_video_or_window_is_rejected(tmp_path, video, window, message):
    image = np.zeros((8, 8, 3), np.uint8)
    source = write_pose_list(tmp_path, (1, "1,9,1,9", image), (video, window, image))
    with pytest.raises(tpd.DataError, match=f"line 2: .*{message}"):
        tpd.compute_mean(source, show=False)


def test_dataset_without_mean_file_is_rejected(tmp_path):
    with pytest.raises(tpd.ConfigError, match="CenterNetDataset subtracts no mean"):
        tpd.compute_mean(write_lines(tmp_path / "boxes.txt", "a.png 1 2 3 4"))


def test_annotation_source_is_rejected(tmp_path):
    dataset = {"type": "HeatmapDataset", "source": write_sources(tmp_path) / "set.json"}
    with pytest.raises(tpd.ConfigError, match=r"set\.json is not a DataHeatmap list"):
        tpd.compute_mean(tpd.experiment_from({"dataset": dataset}))


def test_command_prints_mean_values_and_requires_overwrite(tmp_path):
    source, out = write_database(tmp_path, np.uint8([[[[1, 2]], [[7, 7]]]])), tmp_path / "mean"
    out.write_text("mine")
    arguments = ["mean", str(source), str(out)]
    assert "never overwritten" in str(
        CliRunner().invoke(app, [*arguments, "--overwrite"]).exception
    )
    assert out.read_text() == "mine"
    out.unlink()
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert "--overwrite" in str(CliRunner().invoke(app, arguments).exception)
    assert "mean_value: [1.5, 7]" in CliRunner().invoke(app, [*arguments, "--overwrite"]).stdout
    assert read_mean_image(out).tolist() == [[[1, 2]], [[7, 7]]]
