"""Images and videos with no annotations are prepared as a dataset's test phase prepares them."""

import io
import json
import pickle

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import torchpose_data as tpd
from tests.support.paths import DATA
from tests.support.synthetic import are_equal, make_texture, save
from torchpose_data.images import video
from torchpose_data.tools.demo import write_demo

RECIPES = {
    "openpose": (tpd.CPMDataset, {"crop_size": (96, 128), "do_clahe": True}),
    "openpose as caffe": (tpd.CPMDataset, {"crop_size": 96, "resample": "caffe", "gray": 1}),
    "centernet": (tpd.CenterNetDataset, {"crop_size": 64, "pixel_std": 0.3, "color": "rgb"}),
    "single person": (tpd.SinglePersonCPMDataset, {"crop_size": 96}),
    "heatmap": (tpd.HeatmapDataset, {"cropsize": 100, "outsize": 64, "scale": 0.5}),
    **{
        target: (tpd.TopDownDataset, {"crop_size": (64, 48), "target": target, "padding": 1.1})
        for target in ("udp", "msra", "dark", "simcc", "coordinates")
    },
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("unlabelled") / "demo")


@pytest.fixture(scope="module")
def whole_image_recipe(demo):
    return tpd.CenterNetDataset(demo / "val.json", crop_size=32).describe()


@pytest.fixture(scope="module")
def top_down_recipe(demo):
    return tpd.TopDownDataset(demo / "val.json", crop_size=(32, 24)).describe()


def write_video(path, count=90):
    """Frame n is grey, at the level 2 n."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 30, (64, 64))
    for n in range(count):
        writer.write(np.full((64, 64, 3), 2 * n, np.uint8))
    writer.release()
    return path


def round_trip(description):
    torch.save(json.loads(json.dumps(description)), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def decode_outputs(like, targets, meta, recipe):
    if recipe == "centernet":
        return [detections.boxes for detections in tpd.decode_boxes(like, *targets[:4], meta)]
    if recipe.startswith("openpose"):
        pafs, heatmaps = targets[0][:, 57:95], targets[0][:, 95:]
        return [detections.joints for detections in tpd.decode_people(like, pafs, heatmaps, meta)]
    outputs = tuple(targets[:2]) if recipe == "simcc" else targets[0]
    return tpd.decode_joints(like, tpd.flip_back(like, outputs), meta)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_description_reproduces_test_phase_inputs_and_decoding(demo, recipe):
    dataset_class, settings = RECIPES[recipe]
    test = dataset_class(demo / "val.json", phase="test", meta=True, **settings)
    description = dataset_class(demo / "val.json", **settings).describe()
    assert round_trip(description) == description
    assert str(demo) not in json.dumps(description)
    records = [test._read_record(i) for i in range(len(test))]
    boxes = None
    if test.crop.per_instance:
        corners = np.array([record.instances.boxes[:1] for record in records])
        boxes = np.dstack([corners[..., :2], corners[..., 2:] - corners[..., :2]])
    expected, meta = default_collate(list(test))
    for like in (test, description):
        images = tpd.ImageDataset([record.image for record in records], like=like, boxes=boxes)
        data, image_meta = next(iter(DataLoader(images, len(images))))
        assert are_equal(data, expected.data)
        assert are_equal(image_meta.matrix, meta.matrix)
        assert type(image_meta) is type(meta)
        assert images.describe() == description
    expected_outputs = decode_outputs(test, expected[1:], meta, recipe)
    for like in (images, description):
        np.testing.assert_equal(
            decode_outputs(like, expected[1:], image_meta, recipe), expected_outputs
        )


@pytest.mark.parametrize("recipe", ["openpose", "centernet", "heatmap", "single person", "udp"])
def test_draw_objects_restores_colors_of_sample_or_path(demo, recipe):
    dataset_class, settings = RECIPES[recipe]
    default, changed = (
        dataset_class(demo / "val.json", phase="val", **overrides) for overrides in ({}, settings)
    )
    for dataset, argument in ((default, default.skeleton), (changed, changed.describe())):
        data, joints = dataset[0].data, dataset.inspect(0).joints
        expected = tpd.draw_objects(dataset.painter.pixels(data[:3].numpy()), joints, argument)
        actual = tpd.draw_objects(data, torch.tensor(joints, requires_grad=True), argument)
        assert abs(np.asarray(actual, int) - np.asarray(expected)).max() <= 1  # ties in rounding
    assert tpd.draw_objects(default.source.images[0]) == tpd.draw_objects(default.source_image(0))


def test_lmdb_description_keeps_image_size(demo):
    test = tpd.CPMLmdbDataset(demo / "lmdb", phase="test")
    images = tpd.ImageDataset(test.source_image(0)[..., ::-1], like=test.describe())
    assert are_equal(images[0][0], test[0].data)


def test_directory_is_read_in_natural_order_and_equals_arrays(tmp_path, whole_image_recipe):
    names, rng = ["a2.png", "A10.png", "b/1.png"], np.random.default_rng(0)
    pixels = [make_texture(rng, 40, 30 + n) for n in range(3)]
    for name, image in zip([*names, ".hidden.png"], [*pixels, pixels[0]], strict=True):
        save(tmp_path / name, image)
    (tmp_path / "notes.txt").write_text("no image")
    files = tpd.ImageDataset(tmp_path, like=whole_image_recipe)
    assert [files.where(i) for i in range(len(files))] == [str(tmp_path / n) for n in names]
    arrays = tpd.ImageDataset([image[..., ::-1] for image in pixels], like=whole_image_recipe)
    assert all(are_equal(a[0], b[0]) for a, b in zip(files, arrays, strict=True))
    assert [meta.image_id for _, meta in pickle.loads(pickle.dumps(files))] == [0, 1, 2]


def test_boxes_match_images_by_id_or_name(tmp_path, top_down_recipe):
    for name in ("000785.png", "000012.png"):
        save(tmp_path / name, np.zeros((40, 40, 3), np.uint8))
    boxes = [{"image_id": key, "bbox": [1, 2, 9, 9], "score": 0.5} for key in (785, "000012.png")]
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    for argument in (boxes, tmp_path / "boxes.json"):
        metas = [
            meta for _, meta in tpd.ImageDataset(tmp_path, like=top_down_recipe, boxes=argument)
        ]
        assert [(meta.image_id, meta.box_score) for meta in metas] == [(785, 0.5), (12, 0.5)]
    with pytest.raises(tpd.DataError, match="box 2: image_id 7 is no image"):
        tpd.ImageDataset(tmp_path, like=top_down_recipe, boxes=[*boxes, boxes[0] | {"image_id": 7}])
    with pytest.raises(tpd.DataError, match="has 1 entries, but there are 2 images"):
        tpd.ImageDataset(tmp_path, like=top_down_recipe, boxes=[np.ones((1, 4))])
    with pytest.raises(tpd.DataError, match=r"boxes\[1\], for .*000785"):
        tpd.ImageDataset(tmp_path, like=top_down_recipe, boxes=[[], np.ones((1, 3))])


def test_default_box_is_full_image(top_down_recipe):
    image = make_texture(np.random.default_rng(0), 50, 70)
    boxed = tpd.ImageDataset(image, like=top_down_recipe, boxes=[torch.tensor([[0, 0, 70, 50]])])
    assert are_equal(tpd.ImageDataset(image, like=top_down_recipe)[0][0], boxed[0][0])


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("loader", ["stock", "make_loader", "device"])
def test_video_frames_load_once_in_order(tmp_path, whole_image_recipe, loader, worker_count):
    frames = tpd.ImageDataset(write_video(tmp_path / "a.avi"), like=whole_image_recipe)
    options = {"device": "cpu"} if loader == "device" else {}
    create_loader = DataLoader if loader == "stock" else tpd.make_loader
    batches = list(create_loader(frames, batch_size=40, num_workers=worker_count, **options))
    assert torch.cat([meta.image_id for _, meta in batches]).tolist() == list(range(90))
    assert not any(data.is_shared() for data, _ in batches)  # leased, not copied by torch
    assert type(batches[0]) is list
    capture = cv2.VideoCapture(str(tmp_path / "a.avi"))
    arrays = tpd.ImageDataset(
        [capture.read()[1][..., ::-1] for _ in range(90)], like=whole_image_recipe
    )
    assert are_equal(
        torch.cat([data for data, _ in batches]), torch.stack([data for data, _ in arrays])
    )


def test_video_boxes_are_read_without_seeking(tmp_path, top_down_recipe, monkeypatch):
    boxes = [{"image_id": n, "bbox": [5, 5, 20, 20]} for n in (6, 3, 6, 3)]
    frames = tpd.ImageDataset(write_video(tmp_path / "a.avi"), like=top_down_recipe, boxes=boxes)
    monkeypatch.delattr(video._Decoder, "_seek")
    assert [meta.instance_id for _, meta in frames] == [1, 3, 0, 2]


def test_invalid_images_are_rejected_with_location(tmp_path, whole_image_recipe):
    with pytest.raises(tpd.DataError, match=f"{tmp_path.name}: has no images"):
        tpd.ImageDataset(tmp_path, like=whole_image_recipe)
    with pytest.raises(tpd.DataError, match=r"a\.png: does not exist"):
        tpd.ImageDataset([tmp_path / "a.png"], like=whole_image_recipe)
    with pytest.raises(tpd.DataError, match=r"source\[1\]: is float64"):
        tpd.ImageDataset([np.zeros((9, 9), np.uint8), np.zeros((9, 9))], like=whole_image_recipe)


@pytest.mark.parametrize("suffix", ["avi", "mov", "mkv"])
@pytest.mark.parametrize("missing_bytes", [9, 5000])
def test_truncated_video_is_rejected(tmp_path, whole_image_recipe, suffix, missing_bytes):
    path = write_video(tmp_path / f"a.{suffix}")
    assert len(tpd.ImageDataset(path, like=whole_image_recipe)) == 90
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    with pytest.raises(tpd.DataError, match=rf"a\.{suffix}: truncated by [\d,]+ bytes"):
        tpd.ImageDataset(path, like=whole_image_recipe)


def test_description_keeps_training_white_level(tmp_path):
    bright, dark = (
        save(tmp_path / f"{peak}.png", np.linspace(0, peak, 1024).astype(np.uint16).reshape(32, 32))
        for peak in (4095, 900)
    )
    source = tpd.Annotations.from_arrays([bright, dark], np.full((2, 1, 1, 2), 9.0))
    train = tpd.CenterNetDataset(source, crop_size=32)
    test = tpd.CenterNetDataset(source, crop_size=32, phase="test", white_level=4095)
    assert are_equal(tpd.ImageDataset(dark, like=train.describe())[0][0], test[1].data)


def test_custom_crop_requires_dataset_instead_of_description(demo):
    class Corner(tpd.WholeImageCrop):
        pass

    like = tpd.PoseDataset(demo / "val.json", Corner(crop_size=32), tpd.UDPCodec(), phase="test")
    assert are_equal(tpd.ImageDataset(like.source.images[0], like=like)[0][0], like[0].data)
    with pytest.raises(tpd.ConfigError, match="Corner is custom code"):
        like.describe()


def test_describe_rejects_meanfile_and_segmentation():
    directory = str(DATA / "golden/heatmap")
    for key, value in {"meanfile": f"{directory}/means.binaryproto", "segmentation": True}.items():
        with pytest.raises(tpd.ConfigError, match=f"{key}: belongs to the training images"):
            tpd.HeatmapDataset(f"{directory}/train.txt", phase="test", **{key: value}).describe()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade torchpose-data"),
        ({"crop": {"name": "os.system", "settings": {}}}, "there is no crop 'os.system'"),
        ({"crop": {"name": "box", "settings": {"pading": 2}}}, "pading: no such setting"),
        ({"pixels": {}}, "missing required field"),
        ({"skeleton": {"joints": ["a"]}}, "do not fit its skeleton"),
    ],
)
def test_invalid_description_is_rejected(whole_image_recipe, change, message):
    with pytest.raises(tpd.ConfigError, match=message):
        tpd.ImageDataset(np.zeros((9, 9), np.uint8), like=whole_image_recipe | change)


def test_whole_image_crop_rejects_boxes(whole_image_recipe):
    with pytest.raises(tpd.ConfigError, match="WholeImageCrop does not follow boxes"):
        tpd.ImageDataset(np.zeros((9, 9), np.uint8), like=whole_image_recipe, boxes=[[1, 1, 4, 4]])


def test_empty_detections_give_no_samples(source_directory):
    like = tpd.TopDownDataset(source_directory / "set.json")
    images = tpd.ImageDataset([np.zeros((9, 9), np.uint8)], like=like, boxes=[np.zeros((0, 4))])
    assert list(torch.utils.data.DataLoader(images)) == []


def test_unsupported_video_format_is_not_called_damaged(tmp_path, top_down_recipe):
    (tmp_path / "00001.MTS").write_bytes(b"G" * 188)
    with pytest.raises(tpd.DataError, match="video format is not read; convert it"):
        tpd.ImageDataset(tmp_path / "00001.MTS", like=top_down_recipe)
