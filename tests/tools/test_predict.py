"""`predict_poses`, with models that return the targets."""

import json
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.support.oracle import SIZE, Oracle, annotate, make_images, make_poses, write_video
from tests.support.paths import DATA
from tests.support.servers import serve_http
from torchpose_data.images import video
from torchpose_data.tools.prediction import predict
from torchpose_data.tools.prediction.inputs import InputDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

IMAGES = make_images(6)
POSES = make_poses()
POSES[2, 0] = POSES[4] = POSES[3, 1, 1] = np.nan
FULL_IMAGE = {"phase": "test", "crop_size": SIZE, "labels": "corrected"}


def assert_tracks_equal(predictions, expected, tolerance=0.05):
    joints = predictions.joints[..., :2]
    order = np.argsort(np.nanmean(joints[..., 0], (0, 2)))
    np.testing.assert_allclose(joints[:, order], expected, atol=tolerance)


def predict_with_oracle(dataset, source=IMAGES, **options):
    like = json.loads(json.dumps(dataset.describe()))
    return tpd.predict_poses(Oracle(dataset), source, like, show=False, **options)


@pytest.fixture
def bottom_up():
    return tpd.CPMDataset(annotate(IMAGES, POSES), stride=4, sigma=4, **FULL_IMAGE)


@pytest.fixture
def short_tables(monkeypatch):
    monkeypatch.setattr(predict, "_BATCHES_PER_TABLE", 1)


@pytest.mark.parametrize("source_type", ["arrays", "directory", "video"])
def test_bottom_up(bottom_up, source_type, tmp_path, short_tables):
    for index, image in enumerate(IMAGES):
        cv2.imwrite(str(tmp_path / f"{index}.png"), image[..., ::-1])
    source = IMAGES if source_type == "arrays" else tmp_path
    if source_type == "video":
        source = write_video(tmp_path / "video.mkv", IMAGES)
    predictions = predict_with_oracle(bottom_up, source, batch_size=4)
    assert_tracks_equal(predictions, POSES)
    assert np.isfinite(predictions.scores).sum(1).tolist() == [2, 2, 1, 2, 0, 2]
    assert repr(predictions) == "<Predictions: 9 instances in 6 frames, 2 tracks>"


def test_remote_images_take_storage_options(bottom_up, tmp_path):
    pytest.importorskip("aiohttp")
    for index, image in enumerate(IMAGES):
        cv2.imwrite(str(tmp_path / f"{index}.png"), image[..., ::-1])
    options = {"batch_size": 4, "storage_options": {"headers": {"User-Agent": "test"}}}
    with serve_http(tmp_path) as server:
        urls = [f"{server.url}/{index}.png" for index in range(6)]
        assert_tracks_equal(predict_with_oracle(bottom_up, urls, **options), POSES)
    with pytest.raises(tpd.ConfigError, match="storage_options: applies only to a URL"):
        predict_with_oracle(bottom_up, tmp_path, **options)


def test_centernet():
    dataset = tpd.CenterNetDataset(annotate(IMAGES, make_poses()), **FULL_IMAGE)
    assert_tracks_equal(predict_with_oracle(dataset), make_poses())


@pytest.mark.parametrize("target", ["udp", "simcc", "coordinates"])
@pytest.mark.parametrize("detector_type", [tpd.CPMDataset, tpd.CenterNetDataset])
def test_two_stages_decode_each_frame_once(
    detector_type, target, tmp_path, monkeypatch, short_tables
):
    poses = make_poses()
    poses[2, 0] = poses[4] = np.nan
    source = annotate(IMAGES, poses)
    detector = detector_type(source, **FULL_IMAGE)
    top_down = tpd.TopDownDataset(source, phase="test", target=target, crop_size=64, padding=2)
    path = write_video(tmp_path / "video.mkv", IMAGES)
    read_frame, indices = video.Video.read_frame, []
    monkeypatch.setattr(
        video.Video, "read_frame", lambda self, i: indices.append(i) or read_frame(self, i)
    )
    pair = Oracle(detector), detector.describe()
    assert_tracks_equal(
        predict_with_oracle(top_down, path, detector=pair, batch_size=1), poses, 0.3
    )
    assert indices == [0, *range(6)]  # opening the video reads its first frame


@pytest.mark.parametrize("dataset_type", [tpd.SinglePersonCPMDataset, tpd.TopDownDataset])
def test_without_detector_each_image_is_one_instance(dataset_type):
    poses = make_poses()[:, :1]
    source = annotate(IMAGES, poses, boxes=[[[0, 0, SIZE, SIZE]]] * 6)
    dataset = dataset_type(source, phase="test", crop_size=SIZE)
    assert_tracks_equal(predict_with_oracle(dataset), poses)


@pytest.mark.parametrize("data_dtype", ["float32", "uint8"])
def test_one_stage(data_dtype):
    settings = {"phase": "test", "crop_size": SIZE, "data_dtype": data_dtype}
    dataset = tpd.InstanceDataset(annotate(IMAGES, POSES), **settings)
    batch = torch.utils.data.default_collate(list(dataset))
    outputs = batch.boxes, batch.valid, batch.joints, batch.classes
    predictions = tpd.predict_poses(lambda _: outputs, IMAGES, dataset.describe(), show=False)
    assert_tracks_equal(predictions, POSES)
    with pytest.raises(tpd.ConfigError, match="flip_test cannot average"):
        tpd.predict_poses(lambda _: outputs, IMAGES, dataset, flip_test=True)


def test_two_stages_at_a_fixed_scale_in_grey():
    poses = make_poses()
    source = annotate([image[:, :120] for image in IMAGES], poses)
    settings = {"phase": "test", "scale_by": 1.0, "color": "gray", "crop_size": 96}
    detector = tpd.CenterNetDataset(source, **settings)
    top_down = tpd.TopDownDataset(source, **settings)
    pair = Oracle(detector), detector.describe()
    predictions = predict_with_oracle(top_down, [image[:, :120] for image in IMAGES], detector=pair)
    assert_tracks_equal(predictions, poses)


def test_heatmap_dataset(tmp_path):
    poses = make_poses()[:, :1]
    lines = []
    for index, (image, pose) in enumerate(zip(IMAGES, poses, strict=True)):
        cv2.imwrite(str(tmp_path / f"{index}.png"), image)
        lines.append(f"{index}.png {','.join(map(str, pose.ravel()))} 0,0,0,0,0 0")
    (tmp_path / "list.txt").write_text("\n".join(lines))
    dataset = tpd.HeatmapDataset(tmp_path / "list.txt", phase="test", outsize=64, cropsize=SIZE)
    assert_tracks_equal(predict_with_oracle(dataset, tmp_path), poses)


@pytest.mark.parametrize("dataset_type", [tpd.CPMDataset, tpd.CenterNetDataset])
def test_flip_test_averages_both_outputs(dataset_type):
    poses = make_poses()
    dataset = dataset_type(annotate(IMAGES, poses), **FULL_IMAGE)
    mirrored = (poses * (-1, 1) + (SIZE - 1, 0))[:, :, [0, 2, 1, 3]]
    flipped = dataset_type(annotate([i[:, ::-1] for i in IMAGES], mirrored), **FULL_IMAGE)
    original_oracle, flipped_oracle = Oracle(dataset), Oracle(flipped)

    def model(data):
        if torch.equal(data.flatten(1), original_oracle.inputs):
            return original_oracle(data)
        outputs = list(flipped_oracle(data))
        outputs[dataset_type is tpd.CPMDataset] *= 0.5  # the heatmaps or the centres
        return outputs

    predictions = tpd.predict_poses(model, IMAGES, dataset, flip_test=True, show=False)
    assert_tracks_equal(predictions, poses)
    np.testing.assert_allclose(predictions.scores, 0.75, atol=0.01)


def open_two_classes(poses):
    names = {"class_names": ("ann", "bob"), "category_ids": (1, 2)}
    source = replace(annotate(IMAGES, poses), classes=np.tile([0, 1], 6), **names)
    return tpd.CenterNetDataset(source, **FULL_IMAGE)


def test_identities_are_tracks_through_both_stages():
    poses = make_poses()
    poses[3:] = poses[3:, ::-1]  # a jump that linking by distance would not follow
    detector = open_two_classes(poses)
    like = detector.describe()
    like["statistics"]["has_identities"] = True
    oracle = Oracle(detector)
    oracle.outputs[0] += 0.5 * oracle.outputs[0].flip(1)  # a weaker peak for the other identity
    top_down = tpd.TopDownDataset(annotate(IMAGES, poses), phase="test", crop_size=64, padding=2)
    for predictions in (
        tpd.predict_poses(oracle, IMAGES, like, show=False),
        predict_with_oracle(top_down, detector=(oracle, like)),
    ):
        assert predictions.track_names == ("ann", "bob")
        np.testing.assert_allclose(predictions.joints[..., :2], poses, atol=0.05)


def test_heatmaps_do_not_name_a_class():
    source = open_two_classes(make_poses()).annotations
    like = tpd.CPMDataset(source, **FULL_IMAGE).describe()
    like["statistics"]["has_identities"] = True
    oracle = Oracle(tpd.CPMDataset(source, **FULL_IMAGE))
    predictions = tpd.predict_poses(oracle, IMAGES, like, show=False)
    assert predictions.track_names == ("individual_1", "individual_2")
    assert_tracks_equal(predictions, make_poses())


def test_detector_supplies_only_the_classes_of_the_model():
    poses = make_poses()
    detector = open_two_classes(poses)
    source = replace(annotate(IMAGES, poses[:, 1:]), class_names=("bob",))
    top_down = tpd.TopDownDataset(source, phase="test", crop_size=64, padding=2)
    predictions = predict_with_oracle(top_down, detector=(Oracle(detector), detector))
    assert predictions.track_names == ("bob_1",)
    assert_tracks_equal(predictions, poses[:, 1:])


def test_limits_select_instances(bottom_up):
    assert predict_with_oracle(bottom_up, max_instances=1).scores.shape == (6, 1)
    scores = predict_with_oracle(bottom_up, min_score=0.8).scores
    assert np.isfinite(scores).sum(1).tolist() == [2, 2, 1, 1, 0, 2]  # one lacks a joint


def test_module_runs_in_evaluation_mode_with_its_dtype(bottom_up):
    like = tpd.TopDownDataset(bottom_up.annotations, crop_size=32).describe()
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 4, 4), torch.nn.BatchNorm2d(4)).double()
    model[0].eval()
    tpd.predict_poses(model, IMAGES, like, device="cpu", show=False)
    assert [module.training for module in model.modules()] == [True, False, True]
    assert model[1].num_batches_tracked == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_device(bottom_up):
    oracle = Oracle(bottom_up)
    oracle.inputs, oracle.outputs = oracle.inputs.cuda(), [o.cuda() for o in oracle.outputs]
    assert_tracks_equal(tpd.predict_poses(oracle, IMAGES, bottom_up, device="cuda"), POSES)


def test_progress_bar_counts_frames(bottom_up, capsys):
    tpd.predict_poses(Oracle(bottom_up), IMAGES, bottom_up)
    assert "6/6" in capsys.readouterr().err


def test_other_scale_gives_one_warning(bottom_up):
    with pytest.warns(UserWarning, match=r"scaled by 0\.5 .* by 1 to 1.*scale_by=1\.0") as caught:
        predict_with_oracle(bottom_up, make_images(3, 2 * SIZE), batch_size=1)
    assert len(caught) == 1


def test_fixed_scale_crop_of_a_larger_image_gives_one_warning(bottom_up):
    like = tpd.TopDownDataset(bottom_up.annotations, scale_by=1.0, crop_size=32)
    model = torch.nn.Conv2d(3, 4, 4, 4)
    tpd.predict_poses(model, make_images(1, 40), like, show=False)
    with pytest.warns(UserWarning, match=r"source\[0\] .* 32 x 32 crop.*detector=") as caught:
        tpd.predict_poses(model, IMAGES, like, show=False)
    assert len(caught) == 1


def test_corrupt_image_of_a_later_batch_is_named(bottom_up, tmp_path):
    for index, image in enumerate(IMAGES):
        cv2.imwrite(str(tmp_path / f"{index}.png"), image[..., ::-1])
    (tmp_path / "5.png").write_bytes(b"not an image")
    with pytest.raises(tpd.DataError, match=r"^\S+5\.png"):
        predict_with_oracle(bottom_up, tmp_path, batch_size=2)


@pytest.mark.parametrize("data_dtype", ["float32", "uint8"])
@pytest.mark.parametrize("dataset_type", [tpd.CPMDataset, tpd.InstanceDataset, tpd.TopDownDataset])
def test_inputs_equal_those_of_image_dataset(bottom_up, dataset_type, data_dtype):
    like = dataset_type(bottom_up.annotations, crop_size=64, data_dtype=data_dtype)
    images = [image[:, :120] for image in IMAGES[:2]]
    dataset = InputDataset(images, like=like)
    ((data, meta),) = dataset.render_inputs(dataset.source.images)
    expected = torch.utils.data.default_collate(list(tpd.ImageDataset(images, like=like)))
    assert torch.equal(data, expected[0])
    assert torch.equal(meta.matrix, expected[1].matrix)


@pytest.mark.parametrize("dataset_type", [tpd.SinglePersonCPMDataset, tpd.TopDownDataset])
def test_crops_equal_those_of_image_dataset(bottom_up, dataset_type):
    like = dataset_type(bottom_up.annotations, crop_size=64)
    dataset = InputDataset(IMAGES[0], like=like)
    corners = np.array([[10.5, 20, 50.5, 90], [-8, 100, 30, 140]])
    ((data, meta),) = dataset.render_inputs([dataset.source.images[0]] * 2, corners)
    crops = tpd.ImageDataset(IMAGES[0], like=like, boxes=[[[10.5, 20, 40, 70], [-8, 100, 38, 40]]])
    expected = torch.utils.data.default_collate(list(crops))
    assert torch.equal(data, expected[0])
    assert torch.equal(meta.matrix, expected[1].matrix)


def test_inputs_of_different_sizes():
    like = tpd.CPMLmdbDataset(DATA / "golden/cpm/coco_lmdb").describe()
    shapes = []

    def model(data):
        shapes.append(tuple(data.shape))
        return torch.zeros(len(data), 57, data.shape[2] // 8, data.shape[3] // 8).split([38, 19], 1)

    predictions = tpd.predict_poses(model, [*make_images(1, 32), *IMAGES[:1]], like, show=False)
    tpd.predict_poses(model, IMAGES, like, show=False)
    assert shapes == [(1, 3, 32, 32), (1, 3, SIZE, SIZE), (6, 3, SIZE, SIZE)]
    assert predictions.joints.shape == (2, 1, 18, 3)
    assert np.isnan(predictions.joints).all()


def test_memory_does_not_grow_with_the_video(bottom_up, tmp_path, short_tables):
    outputs = Oracle(bottom_up)(bottom_up[0].data[None])
    peaks = []
    for count in (16, 16, 160):
        path = write_video(tmp_path / f"{len(peaks)}.mkv", [np.zeros_like(IMAGES[0])] * count)
        tracemalloc.start()
        tpd.predict_poses(lambda _: outputs, path, bottom_up, batch_size=1, show=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 10 * IMAGES[0].nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "model must be callable"),
        ({"model": lambda data: data}, r"model must return \(pafs, heatmaps\).*got a Tensor"),
        ({"detector": (len, {})}, "only to a top-down model"),
        ({"min_score": 2}, "min_score must be"),
        ({"max_instances": 0}, "max_instances must be"),
        ({"batch_size": 0}, "batch_size must be"),
    ],
)
def test_invalid_argument_is_named(bottom_up, options, message):
    arguments = {"model": Oracle(bottom_up), "source": IMAGES, "like": bottom_up, "show": False}
    with pytest.raises(tpd.ConfigError, match=message):
        tpd.predict_poses(**arguments | options)


def test_invalid_detector_is_rejected(bottom_up):
    like = tpd.TopDownDataset(bottom_up.annotations)
    for detector, message in ((len, "must be a pair"), ((len, like), "must take full images")):
        with pytest.raises(tpd.ConfigError, match=message):
            tpd.predict_poses(len, IMAGES, like, detector=detector)
