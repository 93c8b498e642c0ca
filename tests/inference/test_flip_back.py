"""The targets of a mirrored input, mirrored restored, are those of the input itself."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import torchpose_data as tpd
from tests.support.top_down_cases import (
    BODY,
    POSE,
    TARGETS,
    SingleInstanceSource,
    get_ideal_outputs,
)
from torchpose_data.codecs.heatmap import HeatmapCodec


class MirrorCrop(tpd.Crop):
    """The image's corner as it is, or `data.flip(-1)` of that."""

    def __init__(self, flips, width=128):
        self.flips, self.size = flips, (112, width)

    def params(self, record, rng):
        return tpd.Sample(None, None)

    def matrix(self, record, params):
        return [[-1, 0, self.size[1] - 1] if self.flips else [1, 0, 0], [0, 1, 0]]


def make_flipped_pair(codec, width=128, source=None):
    original, flipped = (
        tpd.PoseDataset(source or SingleInstanceSource(), MirrorCrop(f, width), codec)
        for f in (0, 1)
    )
    return original, default_collate([original[0]]), default_collate([flipped[0]])


def make_top_down_codec(target):
    return type(tpd.TopDownDataset(SingleInstanceSource(), target=target).codec)()


# mmpose's shift of a whole cell is one pixel too much, and its SimCC bins move by half a pixel.
@pytest.mark.parametrize(
    ("target", "offset"), [("udp", 0), ("dark", 1), ("simcc", 0.5), ("coordinates", 0)]
)
def test_top_down_outputs_decode_to_unflipped_joints(target, offset):
    dataset, original, flipped = make_flipped_pair(make_top_down_codec(target))
    actual = tpd.decode_joints(dataset, tpd.flip_back(dataset, get_ideal_outputs(flipped)))
    expected = tpd.decode_joints(dataset, get_ideal_outputs(original))
    np.testing.assert_allclose((actual - expected)[0, :, :2], [[offset, 0]] * 6, atol=0.01)


def test_msra_maps_shift_one_cell_right():
    dataset = tpd.TopDownDataset(SingleInstanceSource(), target="msra", crop_size=(4, 16))
    maps = torch.arange(24.0).reshape(1, 6, 1, 4)
    assert tpd.flip_back(dataset, maps)[0, :2, 0].tolist() == [[3, 3, 2, 1], [11, 11, 10, 9]]


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_keep_their_type_and_are_not_modified(target):
    dataset, _, flipped = make_flipped_pair(make_top_down_codec(target))

    def flip_first(convert):
        outputs = get_ideal_outputs(flipped)
        outputs = list(map(convert, outputs)) if target == "simcc" else convert(outputs)
        restored = tpd.flip_back(dataset, outputs)
        assert type(restored) is type(outputs)
        return restored[0] if target == "simcc" else restored

    before, expected = flipped[1].clone(), flip_first(lambda tensor: tensor)
    assert torch.equal(flipped[1], before)
    np.testing.assert_array_equal(flip_first(torch.Tensor.numpy), expected)
    assert flip_first(torch.Tensor.bfloat16).dtype == torch.bfloat16
    assert flip_first(lambda tensor: tensor.to("meta")).is_meta
    assert flip_first(lambda tensor: tensor.clone().requires_grad_()).requires_grad


def test_openpose_limbs_swap_or_reverse():
    source = SingleInstanceSource(np.c_[POSE[:, :2], [2, -1, 2, 2, 2, 2]])
    dataset, original, flipped = make_flipped_pair(tpd.OpenPoseCodec(), source=source)
    torch.testing.assert_close(tpd.flip_back(dataset, flipped.label), original.label)
    dataset, original, flipped = make_flipped_pair(tpd.OpenPoseCodec())
    parts, expected = (dataset.codec.split_label(batch.label)[2:] for batch in (flipped, original))
    assert expected[0].abs().amax((2, 3)).min() > 0
    torch.testing.assert_close(tpd.flip_back(dataset, parts), expected)
    torch.testing.assert_close(tpd.flip_back(dataset, parts[1]), expected[1])
    torch.testing.assert_close(tpd.flip_back(dataset, torch.cat(parts, 1)), torch.cat(expected, 1))


def test_ambiguous_channel_count_is_rejected():
    source = SingleInstanceSource(skeleton=replace(BODY, extra_limbs=[]))  # 3 limbs and 6 joints
    dataset, _, flipped = make_flipped_pair(tpd.OpenPoseCodec(), source=source)
    with pytest.raises(tpd.ConfigError, match="could be fields or heatmaps"):
        tpd.flip_back(dataset, dataset.codec.split_label(flipped.label).pafs)


def test_limb_without_mirror_image_is_rejected():
    source = SingleInstanceSource(
        skeleton=replace(BODY, limbs=[("head", "left_hand")], extra_limbs=[])
    )
    dataset, _, flipped = make_flipped_pair(tpd.OpenPoseCodec(), source=source)
    with pytest.raises(tpd.ConfigError, match="not its mirror image, head - right_hand"):
        tpd.flip_back(dataset, flipped.label)


@pytest.mark.parametrize("channels", [6, 7, 14])
def test_single_person_maps_equal_unflipped_targets(channels):
    dataset, original, flipped = make_flipped_pair(tpd.SinglePersonCPMCodec())
    restored = tpd.flip_back(dataset, flipped.label[:, :channels])
    torch.testing.assert_close(restored, original.label[:, :channels])


@pytest.mark.parametrize(("labels", "offset"), [("corrected", 0), ("caffe", 1)])
def test_data_heatmap_maps_decode_to_unflipped_joints(labels, offset):
    codec = HeatmapCodec(label_width=32, label_height=28, labels=labels)
    dataset, _, flipped = make_flipped_pair(codec)
    actual = tpd.decode_joints(dataset, tpd.flip_back(dataset, flipped.label))[0, :, :2]
    np.testing.assert_allclose(actual - POSE[:, :2], [[offset, 0]] * 6, atol=0.01)


@pytest.mark.parametrize("width", [128, 131])
@pytest.mark.parametrize(("labels", "offset"), [("corrected", 0), ("caffe", 1)])
def test_centernet_offsets_change_sign(labels, offset, width):
    """Caffe mirrors its boxes about the width, one pixel from where this crop does."""
    dataset, _, flipped = make_flipped_pair(tpd.CenterNetCodec(labels=labels), width)
    (actual,) = tpd.decode_boxes(dataset, *tpd.flip_back(dataset, flipped[1:5]))
    np.testing.assert_allclose(actual.boxes, [[35 + offset, 15, 90 + offset, 95]], atol=1e-3)
    np.testing.assert_allclose(actual.joints[0, :, :2] - POSE[:, :2], [[offset, 0]] * 6, atol=1e-3)
    *_, missing = tpd.flip_back(dataset, (*flipped[1:4], None))
    assert missing is None


def test_custom_codec_can_define_flip_back():
    class Flags(tpd.Codec):
        def fields(self, skeleton, size):
            return {"flags": tpd.Field((6,))}

    class Swapped(Flags):
        def flip_back(self, outputs):
            return outputs[:, self.flip_indices]

    outputs = np.arange(6)[None]
    restored = tpd.flip_back(tpd.TopDownDataset(SingleInstanceSource(), target=Swapped()), outputs)
    assert restored.tolist() == [[0, 2, 1, 3, 5, 4]]
    with pytest.raises(tpd.ConfigError, match="Flags does not define `flip_back`"):
        tpd.flip_back(tpd.TopDownDataset(SingleInstanceSource(), target=Flags()), outputs)
