"""The device's rasterizers against the CPU renderer's."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tests.support.device_rendering import (
    assert_renderers_agree,
    create_plan,
    pack_plans,
    render_on_cpu,
    render_packed,
)
from torchpose_data.core.affine import rotate
from torchpose_data.images.reader import DecodedImage
from torchpose_data.rendering.plan import (
    CAFFE_CUTOFF,
    NO_CUTOFF,
    AffinityFields,
    FinishedArray,
    GaussianMaps,
    Layer,
    LazyMask,
    MaskWeights,
    ScatteredValues,
)
from torchpose_data.rendering.triton.packing import can_pack
from torchpose_data.samples import Field

SAMPLE_COUNT = 3


def draw_keys(rng, row_count, channel_count):
    """Sorted samples and channels. The last sample has no rows."""
    keys = np.sort(rng.integers((SAMPLE_COUNT - 1) * channel_count, size=row_count))
    return np.stack(np.divmod(keys, channel_count), 1)


def draw_gaussians(rng, row_count, channel_count, height=11):
    centers = rng.uniform(-2, (15, height + 1), (row_count, 2))
    centers[::3] = centers[::3].round()
    windows = np.c_[centers - 2, centers + 3].round()
    windows[::2] = -np.inf, -np.inf, np.inf, np.inf
    sigmas = rng.uniform(0.5, 3, row_count)
    cutoffs = rng.choice([CAFFE_CUTOFF, NO_CUTOFF], row_count)
    peaks = rng.choice([1, 0.4, 4], row_count)
    return np.c_[draw_keys(rng, row_count, channel_count), centers, sigmas, windows, cutoffs, peaks]


def draw_segments(rng, row_count, limb_count):
    """Half have integer ends, which put cells exactly on the border of a segment."""
    starts = rng.uniform(-2, 14, (row_count, 2))
    offsets = rng.uniform(-8, 8, (row_count, 2))
    starts[::2] = starts[::2].round()
    offsets[::2] = rng.choice([(0, 5), (-4, 0), (3, 4), (-8, 6), (5, 12)], row_count // 2)
    return np.c_[draw_keys(rng, row_count, limb_count), starts, starts + offsets]


def create_target_plan(seed, is_corrected=True, row_count=120):
    rng = np.random.default_rng(seed)
    image = DecodedImage(np.zeros((22, 26, 3), np.uint8))
    mask = rng.choice(np.uint8([0, 255]), (22, 26))
    layer = Layer("black", (22, 26), image, LazyMask(lambda: mask), rotate(10, 0, 0))
    fields = {
        "label": Field((2 + 6 + 35 + 1, 11, 13), may_halve=True),
        "bins": Field((3, 14), may_halve=True),
        "offsets": Field((2, 11, 13)),
        "classes": Field((4,), np.int64),
        "valid": Field((), bool),
    }
    cells = np.array([[0, 1, 2], [0, 10, 12], [2, 0, 0]])[:row_count]
    targets = [
        MaskWeights("label", 2, rng.random((SAMPLE_COUNT, 2), np.float32)),
        AffinityFields("label", 2, 3, draw_segments(rng, row_count, 3), is_corrected),
        GaussianMaps("label", 8, 35, draw_gaussians(rng, row_count, 35), not is_corrected, True),
        GaussianMaps("bins", 0, 3, draw_gaussians(rng, row_count // 10, 3, height=0)),
        ScatteredValues("offsets", cells, rng.normal(size=(len(cells), 2))),
        FinishedArray("classes", rng.integers(2**40, size=(SAMPLE_COUNT, 4))),
        FinishedArray("valid", np.array([True, False, True])),
    ]
    return create_plan([[layer]] * SAMPLE_COUNT, (22, 26), fields=fields, targets=targets)


@pytest.mark.parametrize("is_corrected", [False, True])
def test_targets_equal_those_of_the_cpu(is_corrected):
    assert_renderers_agree(create_target_plan(0, is_corrected), create_target_plan(1, is_corrected))


def test_empty_tables_give_empty_maps():
    assert_renderers_agree(create_target_plan(0, row_count=0))


def test_dtype_and_layout_apply_only_to_fields_that_allow_it():
    plan = create_target_plan(0)
    outputs, _ = render_packed(*pack_plans(plan), torch.float16, channels_last=True)
    for name, expected in render_on_cpu(plan).items():
        dtype = torch.float16 if plan.fields[name].may_halve else expected.dtype
        torch.testing.assert_close(outputs[name], expected.to(dtype))
    assert outputs["label"].is_contiguous(memory_format=torch.channels_last)
    assert outputs["offsets"].is_contiguous()


def test_plans_with_different_merge_rules_cannot_share_a_launch():
    assert can_pack([create_target_plan(0), create_target_plan(1)])
    assert not can_pack([create_target_plan(0), create_target_plan(0, is_corrected=False)])
