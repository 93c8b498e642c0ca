"""The label of CPMLmdbDataset, with `labels` set to "caffe" and to "corrected"."""

import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.support.synthetic import (
    PAWS,
    are_equal,
    crowd,
    make_texture,
    people,
    person,
    serialize_datum,
    serialize_record,
    write_lines,
    write_records,
)
from torchpose_data.caffe.formats.cpm_record import ABSENT, HIDDEN, UNLABELLED
from torchpose_data.caffe.formats.datum import read_datum
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb
from torchpose_data.loading.batching import Request, make_samples

# Stored joints, as COCO numbers them; then heatmaps and one limb, as OpenPose does.
NOSE, L_SHOULDER, R_SHOULDER, R_ELBOW, R_WRIST = "j0", "j5", "j6", "j8", "j10"
NECK_MAP, R_ELBOW_MAP, R_WRIST_MAP, L_WRIST_MAP = 1, 3, 4, 7
R_FOREARM = slice(16, 18)


@pytest.fixture
def open_people(tmp_path_factory):
    """One record of 128 x 96 in the test phase, which applies no transform."""

    def open_dataset(*joints, mask=None, name="COCO", **settings):
        metadata = people(joints, dataset=name)
        source = write_records(tmp_path_factory.mktemp("lmdb"), metadata, mask=mask)
        return tpd.CPMLmdbDataset(source, **{"phase": "test"} | settings)

    return open_dataset


@pytest.fixture
def encode_label(open_people):
    def encode(*joints, **settings):
        dataset = open_people(*joints, **settings)
        return dataset.split_label(dataset[0].label)

    return encode


def make_forearm(start, end):
    return person(**{R_ELBOW: start, R_WRIST: end})


def get_drawn_joints(label):
    return label.heatmaps[:-1].amax(dim=(1, 2)).nonzero().flatten().tolist()


def test_split_label_names_the_channels_of_a_label_or_a_batch(open_people):
    dataset = open_people(person(j0=(9, 9)))
    label = torch.arange(114.0)[:, None, None].expand(114, 2, 3)
    for value in (label, label[None], label.numpy()):
        parts = dataset.split_label(value)
        spans = [(part.min().item(), part.max().item()) for part in parts]
        assert spans == [(0, 37), (38, 56), (57, 94), (95, 113)]
    assert dataset.split_label(label).pafs._base is label._base
    with pytest.raises(tpd.ConfigError, match="114 channels"):
        dataset.split_label(label[:57])


def test_hidden_joint_is_drawn_and_unlabelled_joint_is_not(tmp_path):
    joints = person(**{NOSE: (20, 20, HIDDEN), R_WRIST: (50, 50)})
    planes = read_datum(
        memoryview(serialize_record(np.zeros((96, 128, 3)), people([joints])))
    ).get_planes()
    planes = planes.copy()
    planes[3, 7].view("<f4")[10] = UNLABELLED  # our writer would have moved it to 0, 0
    write_lmdb(tmp_path, [serialize_datum(planes)])
    dataset = tpd.CPMLmdbDataset(tmp_path, phase="test")
    assert get_drawn_joints(dataset.split_label(dataset[0].label)) == [0]


@pytest.mark.parametrize(
    ("position", "count"),
    [((1, 1), 1), ((128.9, 96.9), 1), ((0.9, 9), 0), ((129, 9), 0), ((9, 97), 0)],
)
def test_joint_is_drawn_within_one_based_image_bounds(encode_label, position, count):
    assert len(get_drawn_joints(encode_label(person(**{NOSE: position})))) == count


def test_midpoint_requires_both_joints(open_people, encode_label):
    shoulders = person(**{L_SHOULDER: (21, 31), R_SHOULDER: (41, 51)})
    assert open_people(shoulders).inspect(0).joints[0, NECK_MAP].tolist() == [30, 40, 1]
    assert NECK_MAP not in get_drawn_joints(encode_label(person(**{L_SHOULDER: (21, 31)})))


@pytest.mark.parametrize(
    ("flip", "joint", "limb"), [(False, R_WRIST_MAP, 8), (True, L_WRIST_MAP, 12)]
)
def test_absent_joint_and_its_limbs_have_zero_weight(open_people, flip, joint, limb):
    dataset = open_people(make_forearm((30, 30), (60, 60, ABSENT)), phase="val")
    label = dataset.split_label(dataset.replay(0, flip=flip).label)
    assert get_drawn_joints(label) == [joint - 1]
    assert not label.pafs.any()
    weights = torch.cat(label[:2]).mean(dim=(1, 2))
    assert (weights < 1).nonzero().flatten().tolist() == [2 * limb, 2 * limb + 1, 38 + joint]
    assert weights.sum() == 57 - 3


def test_joint_absent_from_secondary_instance_keeps_weight(encode_label):
    label = encode_label(person(j0=(9, 9)), make_forearm((30, 30), (60, 60, ABSENT)))
    assert label.heatmap_weights.min() == label.paf_weights.min() == 1


def test_caffe_adds_peaks_and_corrected_takes_their_maximum(encode_label):
    """Two noses 14 pixels either side of cell (5, 5), which is at 43.5: each gives exp(-2)."""
    for labels, origin, count in (("caffe", 1, 2), ("corrected", 0, 1)):
        noses = [person(j0=(43.5 + side + origin, 43.5 + origin)) for side in (-14, 14)]
        heatmaps = encode_label(*noses, labels=labels).heatmaps
        assert heatmaps[0, 5, 5] == pytest.approx(count * np.exp(-2))
        assert heatmaps[-1, 5, 5] == pytest.approx(1 - count * np.exp(-2))


def test_caffe_overwrites_a_field_and_corrected_averages_it(encode_label):
    arms = make_forearm((10, 42), (90, 42)), make_forearm((42, 10), (42, 90))
    assert encode_label(*arms).pafs[R_FOREARM, 5, 5].tolist() == [0, 1]
    assert encode_label(*arms, labels="corrected").pafs[R_FOREARM, 5, 5].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("stride", [2, 4, 8])
def test_field_covers_limb_at_any_stride(encode_label, stride):
    field = encode_label(make_forearm((33, 49), (81, 49)), stride=stride).pafs[R_FOREARM]
    expected = torch.zeros_like(field)
    expected[0, 48 // stride - 1 : 48 // stride + 1, 32 // stride - 1 : 80 // stride + 1] = 1
    assert are_equal(field, expected)


def test_corrected_field_covers_cells_within_1_of_segment(encode_label):
    field = encode_label(make_forearm((35.5, 43.5), (59.5, 43.5)), labels="corrected").pafs[
        R_FOREARM
    ]
    expected = torch.zeros_like(field)
    expected[0, 4:7, 4:8] = expected[0, 5, 3:9] = 1
    assert are_equal(field, expected)


@pytest.mark.parametrize("labels", ["caffe", "corrected"])
def test_zero_length_limb_has_no_field(encode_label, labels):
    label = encode_label(make_forearm((40, 40), (40, 40)), labels=labels)
    assert get_drawn_joints(label) == [R_ELBOW_MAP, R_WRIST_MAP]
    assert not label.pafs.any()


@pytest.mark.parametrize(("name", "count", "x"), [("COCO", 17, 30), ("MPI", 16, 29)])
def test_corrected_labels_subtract_1_from_mpii_only(open_people, name, count, x):
    joints = np.full((count, 3), (30, 30, 1))
    dataset = open_people(joints, name=name, np_in_lmdb=count, labels="corrected")
    assert dataset.inspect(0).joints[0, 0].tolist() == [x, x, 1]


def test_transform_body_joint_false_keeps_stored_order_in_flip(open_people):
    dataset = open_people(person(j10=(60, 60)), phase="val", transform_body_joint=False)
    assert get_drawn_joints(dataset.split_label(dataset.replay(0, flip=True).label)) == [10]


@pytest.mark.parametrize("resample", ["fast", "caffe"])
def test_test_phase_returns_full_image_and_resized_mask(open_people, resample):
    mask = np.full((96, 128), 255, np.uint8)
    mask[:, :40] = 0
    dataset = open_people(person(j0=(9, 9)), mask=mask, resample=resample, stride=5)
    data, label = dataset[0]
    assert np.array_equal(data * 256 + 128, dataset.source_image(0).transpose(2, 0, 1))
    assert label.shape == (114, 19, 25)
    torch.testing.assert_close(label[:57], (torch.arange(25) >= 8).float().expand(57, 19, 25))
    with pytest.raises(tpd.ConfigError, match="no draws"):
        dataset.replay(0, flip=True)


def test_mixed_image_sizes_raise_with_batch_size_hint(tmp_path):
    joints = [person(j0=(9, 9))]
    write_records(tmp_path, people(joints, (96, 128)), people(joints, (80, 80)))
    with pytest.raises(tpd.ConfigError, match="batch_size=1"):
        list(torch.utils.data.DataLoader(tpd.CPMLmdbDataset(tmp_path, phase="test"), 2))


def test_five_plane_and_float_records_equal_six_plane_record(tmp_path):
    rng = np.random.default_rng(0)
    image, metadata = make_texture(rng, 96, 128), people(crowd(rng, 3))
    six_plane_record = serialize_record(image, metadata, image[..., 0], image[..., 1])
    planes = read_datum(memoryview(six_plane_record)).get_planes()
    others = planes[:5], planes.astype(np.float32), planes.view(np.int8).astype(np.float32)
    write_lmdb(tmp_path, [six_plane_record, *map(serialize_datum, others)])
    first, *rest = tpd.CPMLmdbDataset(tmp_path, phase="val")
    assert are_equal(rest, [first] * 3)


@pytest.mark.slow
def test_small_image_is_padded_for_at_most_256_people(tmp_path):
    joints = crowd(np.random.default_rng(0), 257, size=(20, 30)).astype(np.float32)
    write_records(tmp_path, people(joints[:256], (20, 30), people_index=300))
    dataset = tpd.CPMLmdbDataset(tmp_path, phase="test", stride=1)
    metadata, (data, label) = dataset.metadata(0), dataset[0]
    joints[joints[..., 2] == UNLABELLED, :2] = 0
    assert np.array_equal(metadata.joints, joints[:256])
    assert (metadata.height, metadata.width, metadata.people_index) == (20, 30, 255)
    assert data.shape == (3, 9 + 4 * 255, 4 * 255)
    assert not any(part.any() for t in (data, label[:1]) for part in (t[:, 20:], t[:, :, 30:]))
    with pytest.raises(tpd.DataError, match=r"256 other people.*CPMDataset"):
        serialize_record(np.zeros((20, 30, 3)), people(joints, (20, 30)))


def test_custom_num_parts_requires_skeleton_and_uses_corrected_labels(open_people):
    paws = person(3, j0=(10, 10), j1=(30, 30), j2=(50, 50))
    with pytest.raises(tpd.ConfigError, match=r"num_parts.*skeleton"):
        open_people(paws, num_parts=7, np_in_lmdb=3)
    dataset = open_people(paws, num_parts=7, np_in_lmdb=3, skeleton=PAWS, scale_by="height")
    assert (dataset.labels, dataset[0].label.shape) == ("corrected", (16, 12, 16))
    assert open_people(person(j0=(9, 9))).labels == "caffe"


def test_tables_are_indexed_by_record_number_and_epoch(tmp_path):
    records = [people([person(j0=(9, 9))], number=number, total=3) for number in (2, 0, 5)]
    source = write_records(tmp_path / "lmdb", *records[:2])
    write_lines(tmp_path / "rotate_2_3.txt", "10 20", "30 40", "50 60")
    write_lines(tmp_path / "flip_2_3.txt", "0 1", "0 0", "1 0")
    settings = {"aug_way": "table", "aug_table_dir": tmp_path, "num_total_augs": 2}
    dataset = tpd.CPMLmdbDataset(source, scale_prob=0, center_perterb_max=0, **settings)
    for index, epoch, degrees, flip in [(0, 0, 50, True), (0, 3, 60, False), (1, 1, 20, True)]:
        (sample,) = make_samples([Request(dataset, index, 0, epoch)])
        assert are_equal(sample, dataset.replay(index, degrees=degrees, flip=flip))
    with pytest.raises(tpd.ConfigError, match="make_loader"):
        dataset[0]
    out_of_range = tpd.CPMLmdbDataset(write_records(tmp_path / "beyond", records[2]), **settings)
    with pytest.raises(tpd.DataError, match=r"key 0000000.*no row for record number 5"):
        make_samples([Request(out_of_range, 0, 0, 0)])
