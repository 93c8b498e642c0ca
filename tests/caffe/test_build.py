import json
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.support.annotation_files import NAMES, make_coco_object, write_json
from tests.support.format_conversion import (
    convert_to_yolo,
    read_lmdb_metadata,
    read_lmdb_planes,
    read_lmdb_values,
    run_command,
    write_edited_copy,
)
from tests.support.real_caffe import make_net_job, run_jobs
from tests.support.synthetic import (
    compute_centroid,
    make_gaussian_image,
    make_texture,
    save,
    write_coco,
)
from torchpose_data.skeleton.extra_limbs import add_extra_limbs
from torchpose_data.skeleton.presets import COCO, MPII
from torchpose_data.tools.demo import write_scenes

RANDOM_PARAMETERS = {"scale": 0.9, "degrees": 25.0, "offset": (9, -6), "flip": True}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 12)


@pytest.fixture
def build(tmp_path):
    def run(sources, name="out", **options):
        return tpd.build_lmdb(sources, tmp_path / name, show=False, **options).path

    return run


def get_person_ids(database):
    return [(m.annolist_index, m.people_index) for m in read_lmdb_metadata(database)]


def assert_same_samples(database, direct):
    assert len(database) == len(direct)
    for i in range(len(direct)):
        a, b = database.replay(i, **RANDOM_PARAMETERS), direct.replay(i, **RANDOM_PARAMETERS)
        assert torch.equal(a.label, b.label)
        torch.testing.assert_close(a.data, b.data, rtol=0, atol=1e-5)


def test_coco_selection_equals_openpose_scripts(shared, build):
    coco, scripts = shared / "coco", json.loads((shared / "coco/openpose/COCO.json").read_text())
    out = build(coco / "annotations/person_keypoints_train2017.json", shuffle=False)
    assert get_person_ids(out) == [
        (r["annolist_index"], r["people_index"]) for r in scripts["root"]
    ]
    assert list(read_lmdb_values(out)) == [b"%07d" % n for n in range(37)]
    assert [(m.number, m.total) for m in read_lmdb_metadata(out)] == [(n, 37) for n in range(37)]


def test_openpose_json_gives_reference_bytes(shared, build):
    directory = shared / "coco/openpose"
    out = build(directory / "COCO.json", masks=directory / "mask2014", shuffle=False)
    actual_values, expected_values = (
        list(read_lmdb_values(out).values()),
        read_lmdb_values(directory / "lmdb").values(),
    )
    for number, expected_bytes, shape in zip(
        (2, 14, 19, 34),
        expected_values,
        [p.shape for p in read_lmdb_planes(directory / "lmdb")],
        strict=True,
    ):
        differences = np.frombuffer(actual_values[number], np.uint8).astype(int) - bytearray(
            expected_bytes
        )
        planes = differences[-2 - np.prod(shape) : -2].reshape(shape)
        assert abs(planes[:3]).max() <= 2  # JPEG decoders differ
        planes[:3] = planes[3, 2, 7:15] = 0  # and so do the record's number and the total
        assert not differences.any()


def test_caffe_reads_every_record(caffe_bin, scenes, build, tmp_path):
    out = build(scenes)
    expected = np.stack(read_lmdb_planes(out))
    (tmp_path / "net.prototxt").write_text(
        f'layer {{ name: "d" type: "Data" top: "data" data_param {{ source: "{out}" '
        f"backend: LMDB batch_size: {len(expected)} }} }}"
    )
    actual = run_jobs(caffe_bin, {"net": make_net_job(tmp_path / "net.prototxt", 1)}, tmp_path)
    np.testing.assert_array_equal(actual["net"][0]["data"], expected)
    build(scenes, overwrite=True)  # Caffe's lock file does not prevent this


@pytest.mark.parametrize(
    ("labels", "size"),
    [("caffe", (256, 192)), ("corrected", (256, 192)), ("caffe", (40, 32))],  # the last is padded
)
@pytest.mark.slow
def test_database_samples_equal_annotation_samples(tmp_path, build, labels, size):
    source = write_scenes(tmp_path, 6, size=size)
    out = build(source, shuffle=False, min_area=0)
    direct = tpd.CPMDataset(source, labels=labels, min_area=0)
    assert_same_samples(tpd.CPMLmdbDataset(out, labels=labels), direct)


X, Y = 61, 43  # of the bright spot, with the first pixel's centre at 0, 0
MIDPOINT_SKELETON = tpd.Skeleton(["chest", *NAMES], midpoints={"chest": ("left_paw", "right_paw")})


def write_spot_coco(directory, names, spots):
    points = [v for name in names for v in ((*spots[name], 2) if name in spots else (5, 5, 2))]
    objects = [make_coco_object(100, (20, 10, 80, 70), points)]
    category = {"id": 1, "name": "thing", "keypoints": list(names), "skeleton": []}
    return write_coco(
        directory, [make_gaussian_image(96, 128, X, Y, floor=128)], objects, [category]
    )


def write_spot_openpose(directory, preset, dataset, first):
    save(directory / "000000000001.png", make_gaussian_image(96, 128, X, Y, floor=128))
    for kind in ("miss", "all"):
        mask = np.full((96, 128), 255, np.uint8)
        save(directory / f"mask2014/train2014_mask_{kind}_000000000001.png", mask)
    joints = [[X + first, Y + first, 1] if n == "left_wrist" else [5, 5, 1] for n in preset.stored]
    record = {"dataset": dataset, "img_paths": "000000000001.png", "joint_self": joints}
    return write_json(directory, {"root": [record | {"objpos": [60, 45], "scale_provided": 0.19}]})


def write_spot_source(kind, directory):
    """Return the source, its keywords, the joint at the spot, and Caffe's label offset."""
    wrist, paw = {"left_wrist": (X, Y)}, {"left_paw": (X, Y)}
    match kind:
        case "coco":
            return write_spot_coco(directory, COCO.stored, wrist), {}, "left_wrist", 1
        case "coco in another order":
            return write_spot_coco(directory, COCO.stored[::-1], wrist), {}, "left_wrist", 1
        case "openpose":
            return write_spot_openpose(directory, COCO, "COCO", 0), {}, "left_wrist", 1
        case "mpii":
            return write_spot_openpose(directory, MPII, "MPI", 1), {}, "left_wrist", 0
        case "midpoint":
            ends = {"left_paw": (X - 9, Y + 4), "right_paw": (X + 9, Y - 4)}
            return (
                write_spot_coco(directory, NAMES, ends),
                {"skeleton": MIDPOINT_SKELETON},
                "chest",
                0,
            )
        case "yolo":
            return (
                convert_to_yolo(write_spot_coco(directory, NAMES, paw), directory, directory / "y"),
                {},
                "joint_1",
                0,
            )


@pytest.mark.parametrize(
    "kind", ["coco", "coco in another order", "openpose", "mpii", "midpoint", "yolo"]
)
def test_joints_align_with_pixels_for_every_source(tmp_path, build, kind):
    source, options, joint, caffe_shift = write_spot_source(kind, tmp_path)
    out = build(source, **options)
    settings = {"phase": "val", "stride": 1, "sigma": 3, "crop_size_x": 128, "crop_size_y": 128}
    for labels, shift in ((None, caffe_shift), ("corrected", 0)):
        dataset = tpd.CPMLmdbDataset(out, labels=labels, **settings)
        scale = dataset.metadata(0).scales.item(0) / 0.6  # so that nothing is resized
        data, label = dataset.replay(0, scale=scale, degrees=0.0)
        heatmap = dataset.split_label(label).heatmaps[dataset.skeleton.joints.index(joint)]
        offset = compute_centroid(data[0]) - compute_centroid(heatmap)
        np.testing.assert_allclose(offset, shift, atol=0.02)


def test_preset_joints_are_stored_in_caffe_order(tmp_path, build):
    out = build(write_spot_source("coco in another order", tmp_path)[0])
    assert read_lmdb_metadata(out)[0].joints[0, COCO.stored.index("left_wrist")].tolist() == [
        X,
        Y,
        1,
    ]
    assert tpd.CPMLmdbDataset(out).skeleton == COCO


def test_custom_skeleton_is_saved_and_loaded(tmp_path, build):
    out = build(write_spot_source("midpoint", tmp_path)[0], skeleton=MIDPOINT_SKELETON)
    for source in (out, out / "data.mdb"):
        dataset = tpd.CPMLmdbDataset(source)
        assert (dataset.skeleton, dataset.labels) == (
            add_extra_limbs(MIDPOINT_SKELETON),
            "corrected",
        )


def test_report_has_num_parts_of_dataset(tmp_path):
    source = write_spot_source("midpoint", tmp_path)[0]
    report = tpd.build_lmdb(source, tmp_path / "db", skeleton=MIDPOINT_SKELETON, show=False)
    num_parts = tpd.CPMLmdbDataset(report.path).num_parts
    assert report.skeleton.num_parts == num_parts > MIDPOINT_SKELETON.num_parts
    assert str(report).endswith(f"extra limbs, num_parts {num_parts}")


def test_order_depends_on_seed_not_thread_count(scenes, build):
    first = build(scenes, "a", workers=1)
    assert read_lmdb_values(first) == read_lmdb_values(build(scenes, "b", workers=5))
    baseline, other = get_person_ids(build(scenes, "c", shuffle=False)), build(scenes, "d", seed=1)
    assert baseline != get_person_ids(first) != get_person_ids(other)
    assert baseline == sorted(get_person_ids(first)) == sorted(get_person_ids(other))
    subset = build(scenes, "e", limit=4)
    assert get_person_ids(subset) == get_person_ids(first)[:4]
    assert [(m.number, m.total) for m in read_lmdb_metadata(subset)] == [(n, 4) for n in range(4)]


def test_validation_records_are_included_excluded_or_selected(tmp_path, build):
    def make_five_records(content):
        template = content["root"][0]
        content["root"] = [template | {"people_index": n, "isValidation": n % 2} for n in range(5)]

    baseline = write_spot_openpose(tmp_path, COCO, "COCO", 0)
    for choice, kept in {"include": [0, 1, 2, 3, 4], "exclude": [0, 2, 4], "only": [1, 3]}.items():
        out = build(
            write_edited_copy(baseline, make_five_records), choice, validation=choice, shuffle=False
        )
        assert [m.people_index for m in read_lmdb_metadata(out)] == kept
        direct = partial(
            tpd.CPMDataset, write_edited_copy(baseline, make_five_records), validation=choice
        )
        assert direct().annotations.chosen.people_index.tolist() == kept
        assert len(direct(phase="test")) == 1
    with pytest.raises(tpd.DataError, match="no record is marked"):
        build(baseline, validation="only")


def test_sources_with_different_joint_orders_are_merged(tmp_path, build):
    first = write_spot_coco(tmp_path / "a", NAMES, {"left_paw": (1, 2)})
    second = write_spot_coco(tmp_path / "b", ["Paw_R", "Paw_L", "Head"], {"Paw_L": (3, 4)})
    save(tmp_path / "elsewhere/0.png", np.full((96, 128, 3), 7, np.uint8))
    out = build([first, second], images=[None, tmp_path / "elsewhere"], shuffle=False)
    assert [m.joints[0, 1].tolist() for m in read_lmdb_metadata(out, 3)] == [[1, 2, 1], [3, 4, 1]]
    assert [planes[0, 0, 0] for planes in read_lmdb_planes(out)] == [128, 7]
    assert tpd.CPMLmdbDataset(out).skeleton.joints == tuple(NAMES)


def test_missing_joint_has_zero_loss_weight(tmp_path):
    sources = [
        write_spot_coco(tmp_path / "a", NAMES, {}),
        write_spot_coco(tmp_path / "b", ["tail", "head"], {}),
    ]
    report = tpd.build_lmdb(sources, tmp_path / "out", shuffle=False, show=False)
    assert "weight 0: tail" in report.notes[0]
    dataset = tpd.CPMLmdbDataset(report.path, phase="val")
    assert dataset.skeleton.joints == (*NAMES, "tail")
    weights = [dataset.split_label(label).heatmap_weights.amax((1, 2)) for _, label in dataset]
    assert torch.stack(weights).tolist() == [[1, 1, 1, 0, 1], [1, 0, 0, 1, 1]]


def test_mpii_with_coco_keeps_origin_and_has_six_planes(tmp_path, build):
    sources = [write_spot_source(kind, tmp_path / kind)[0] for kind in ("coco", "mpii")]
    assert len(read_lmdb_planes(build(sources[1], "alone"))[0]) == 5
    out = build(sources, shuffle=False)
    assert [len(planes) for planes in read_lmdb_planes(out)] == [6, 6]
    dataset = tpd.CPMLmdbDataset(out, phase="test", stride=1, sigma=3, scale_by="height")
    wrist = dataset.skeleton.joints.index("left_wrist")
    for _, label in dataset:
        actual = compute_centroid(dataset.split_label(label).heatmaps[wrist])
        np.testing.assert_allclose(actual, (X, Y), atol=0.01)


def test_unmatched_joints_are_rejected(tmp_path, build):
    paws, preset = (
        write_spot_coco(tmp_path / "a", NAMES, {}),
        write_spot_coco(tmp_path / "b", COCO.stored, {}),
    )
    necks = write_spot_coco(tmp_path / "c", ["nose", "neck"], {})
    unnamed = convert_to_yolo(paws, paws.parent, tmp_path / "d")
    for sources, skeleton, cause in [
        ([paws, unnamed], None, "does not name them"),
        ([paws, preset], "coco", "has no joint 'nose'"),
        ([paws, preset], {"joints": ["head", "nose", "taill"]}, "no source has the joint 'taill'"),
        ([preset, unnamed], "coco", "has 17 stored joints"),
    ]:
        with pytest.raises(tpd.ConfigError, match=cause):
            build(sources, skeleton=skeleton)
    assert len(read_lmdb_values(build([preset, necks], skeleton="coco", min_joints=1))) == 2
    assert len(read_lmdb_values(build([paws, unnamed], "named", skeleton={"joints": NAMES}))) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limit": 0}, "limit"),
        ({"seed": -1}, "seed"),
        ({"workers": 0}, "workers"),
        ({"validation": "skip"}, "validation"),
        ({"images": [".", "."]}, "got 2 for 1 sources"),
        ({"masks": "."}, "only to OpenPose JSON"),
    ],
)
def test_invalid_setting_is_rejected(scenes, build, options, cause):
    with pytest.raises(tpd.ConfigError, match=cause):
        build(scenes, **options)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda path: path.unlink(), r"1 of its 3 images are missing[\s\S]*2\.jpg"),
        (lambda path: path.write_bytes(path.read_bytes()[:-300]), r"image 102: .*2\.jpg"),
        (lambda path: save(path, np.zeros((9, 9, 3), np.uint8)), "annotated as 128 x 96"),
    ],
)
def test_invalid_image_is_rejected_without_output(tmp_path, build, corrupt, cause):
    images = [make_texture(np.random.default_rng(0), 96, 128)] * 3
    objects = [make_coco_object(100 + n, (9, 9, 50, 50), [20, 20, 2] * 3) for n in range(3)]
    source = write_coco(tmp_path / "in", images, objects, suffix="jpg")
    corrupt(tmp_path / "in/2.jpg")
    with pytest.raises(tpd.DataError, match=cause):
        build(source, shuffle=False)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_record_holds_at_most_256_people(tmp_path, build):
    def write_crowd(count):
        objects = [make_coco_object(100, (9, 9, 50, 50), [n % 60, 20, 2] * 3) for n in range(count)]
        return write_coco(tmp_path / "in", [make_gaussian_image(64, 64, 0, 0)], objects)

    assert (
        len(tpd.CPMLmdbDataset(build(write_crowd(256), limit=1), phase="val").inspect(0).joints)
        == 256
    )
    with pytest.raises(tpd.DataError, match="image 100: 256 other people"):
        build(write_crowd(257), "more")


@pytest.mark.slow
def test_memory_is_independent_of_record_count(tmp_path, build):
    objects = [make_coco_object(100, (9, 9, 50, 50), [20, 20, 2] * 3)]
    source = write_coco(tmp_path, [make_gaussian_image(480, 640, 0, 0)], objects, suffix="jpg")
    tracemalloc.start()
    try:
        out = build([source] * 80, workers=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (out / "data.mdb").stat().st_size / 5


def test_command_reports_size_and_requires_overwrite(scenes, tmp_path):
    arguments = ["build", scenes, scenes, tmp_path / "out", "--images", scenes.parent]
    result = run_command(*arguments, "--images", "-", "--no-shuffle", "--limit", 30)
    size = (tmp_path / "out/data.mdb").stat().st_size
    stated = float(result.stderr.partition("writing about ")[2].partition("MB")[0])
    assert stated == pytest.approx(size / 1e6, rel=0.05)
    assert "out: 30 records" in result.stdout
    with pytest.raises(tpd.ConfigError, match="--overwrite"):
        run_command(*arguments)
    assert len(read_lmdb_values(tmp_path / "out")) == 30
    run_command(*arguments, "--overwrite", "--limit", 2)
    assert len(read_lmdb_values(tmp_path / "out")) == 2


@pytest.mark.parametrize("phase", ["train", "val"])
def test_command_holds_out_the_listed_images(scenes, build, tmp_path, phase):
    (tmp_path / "val.txt").write_text("train/000002.jpg\ntrain/000007.jpg\n")
    options = ["--val-images", tmp_path / "val.txt", "--phase", phase, "--no-shuffle"]
    run_command("build", scenes, tmp_path / "split", *options)
    records = read_lmdb_metadata(build(scenes, shuffle=False))
    expected = [m.centres[0] for m in records if (m.annolist_index in (2, 7)) == (phase == "val")]
    assert 0 < len(expected) < len(records)
    actual = [m.centres[0] for m in read_lmdb_metadata(tmp_path / "split")]
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_custom_database_without_skeleton_file_is_rejected(scenes, build):
    names = [f"point_{n}" for n in range(17)]
    database = build(
        write_edited_copy(scenes, lambda coco: coco["categories"][0].update(keypoints=names))
    )
    saved = tpd.CPMLmdbDataset(database, phase="val")
    skeleton, expected = saved.skeleton, saved[0].label
    (database / "skeleton.yaml").unlink()
    with pytest.raises(tpd.DataError, match=r"skeleton\.yaml is missing"):
        tpd.CPMLmdbDataset(database)
    assert torch.equal(tpd.CPMLmdbDataset(database, phase="val", skeleton=skeleton)[0][1], expected)


@pytest.mark.parametrize("copies", [1, 2])
def test_flip_idx_is_preserved_with_custom_limbs(build, source_directory, tmp_path, copies):
    source = convert_to_yolo(
        source_directory / "set.json", source_directory, tmp_path / "yolo", flip_idx=[0, 2, 1]
    )
    database = build([source] * copies, skeleton=tpd.Skeleton(list("abc"), [("a", "b")]))
    assert tpd.CPMLmdbDataset(database).skeleton.indices.mirror.tolist() == [0, 2, 1]


def test_held_out_16_bit_images_require_white_level(tmp_path, build):
    objects = [make_coco_object(100, (9, 9, 50, 50), [20, 20, 2] * 3)]
    source = write_coco(tmp_path / "in", [np.full((64, 64, 3), 800, np.uint16)], objects)
    with pytest.raises(tpd.ConfigError, match="white_level: required"):
        build(source, phase="val")
    assert read_lmdb_planes(build(source, phase="val", white_level=4095))[0][0, 0, 0] == 50
