import numpy as np
import pytest
import torch
from PIL import Image

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.format_conversion import run_command
from tests.support.synthetic import (
    KINDS,
    PAWS,
    compute_centroid,
    open_dataset,
    serialize_datum,
    write_coco,
    write_sources,
)
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb
from torchpose_data.loading.batching import Request
from torchpose_data.loading.dataset import inspect_request
from torchpose_data.tools import drawing
from torchpose_data.tools.preview import draw_panels, format_caption

TITLES = {
    "cpm_lmdb": ["heatmaps", "fields", "ignored"],
    "cpm": ["heatmaps", "fields", "ignored"],
    "heatmap": ["heatmaps"],
    "centernet": ["centres"],
    "datum": [],
    "single": ["main person", "everyone"],
    "top_down": ["heatmaps"],
    "instances": [],
}


def draw_first_sample(dataset, size, **draws):
    request = Request(dataset, 0, 0, None, draws)
    return draw_panels(request, inspect_request(request), size)


def locate_color(image, color):
    return compute_centroid((np.asarray(image) == color[::-1]).all(2))


def locate_tint(image):
    return compute_centroid(np.ptp(image, axis=2))


@pytest.mark.parametrize("kind", KINDS)
def test_sheet_depends_only_on_the_seed(source_directory, kind):
    dataset, state = open_dataset(kind, source_directory, meta=True), torch.get_rng_state()
    first, repeated, other = (tpd.preview(dataset, seed=seed, size=64) for seed in (0, 0, 1))
    assert first.tobytes() == repeated.tobytes() != other.tobytes()
    assert torch.equal(state, torch.get_rng_state())
    assert list(draw_first_sample(dataset, 64)) == [
        "source",
        "input",
        *TITLES[kind],
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_color_order_and_normalization_do_not_change_the_sheet(source_directory, kind):
    changed = {"color": "rgb", "pixel_mean": [0.4, 0.5, 0.6], "pixel_std": [0.2, 0.3, 0.4]}
    a, b = (tpd.preview(open_dataset(kind, source_directory, **s), size=64) for s in ({}, changed))
    assert abs(np.asarray(a, int) - b).max() <= 2


@pytest.mark.parametrize("flip", [False, True])
def test_sides_heatmaps_and_ignored_regions_are_drawn_at_their_coordinates(tmp_path, flip):
    objects = [
        make_coco_object(100, (20, 20, 88, 88), [0, 0, 0, 90, 40, 2, 0, 0, 0]),
        make_coco_object(100, (32, 80, 24, 24), [0] * 9),
    ]
    source = write_coco(tmp_path, [np.zeros((128, 128, 3), np.uint8)], objects)
    settings = {"crop_size_x": 128, "crop_size_y": 128, "target_dist": 88 / 368, "stride": 4}
    dataset = tpd.CPMDataset(source, **settings)
    inspection = dataset.inspect(0, flip=flip)
    panels = draw_first_sample(dataset, 256, flip=flip)

    def expect_in_panel(x, y, matrix=inspection.matrix):
        return pytest.approx(2 * matrix @ (x, y, 1) + 0.5, abs=0.6)

    assert locate_color(panels["source"], drawing.LEFT_COLOR) == expect_in_panel(
        90, 40, np.eye(2, 3)
    )
    assert locate_color(
        panels["input"], drawing.RIGHT_COLOR if flip else drawing.LEFT_COLOR
    ) == expect_in_panel(90, 40)
    assert locate_tint(panels["heatmaps"]) == expect_in_panel(90, 40)
    cell_aligned_centre = expect_in_panel(127 - 43.5 if flip else 43.5, 91.5, np.eye(2, 3))
    assert locate_tint(panels["ignored"]) == cell_aligned_centre


def test_skeleton_without_limbs_has_no_fields_panel(source_directory):
    dataset = open_dataset("cpm", source_directory, skeleton={"joints": ["head"], "mirror": []})
    assert "fields" not in draw_first_sample(dataset, 64)


def test_table_augmentation_is_previewed(source_directory, tmp_path):
    for name in ("rotate", "flip"):
        (tmp_path / f"{name}_1_7.txt").write_text("0\n" * 7)
    table = open_dataset(
        "cpm", source_directory, aug_way="table", aug_table_dir=tmp_path, num_total_augs=1
    )
    unrotated = open_dataset("cpm", source_directory, max_rotate_degree=0, flip_prob=0)
    assert tpd.preview(table).tobytes() == tpd.preview(unrotated).tobytes()


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_float_data_is_shown_for_any_channel_count(tmp_path, channels):
    write_lmdb(tmp_path, [serialize_datum(np.linspace(0, 0.01, channels * 64).reshape(-1, 8, 8))])
    dataset = tpd.DatumLmdbDataset(tmp_path)
    assert np.ptp(draw_first_sample(dataset, 64)["input"]) > 40


def test_draw_objects_accepts_tensors_and_does_not_modify_pixels():
    pixels = np.zeros((60, 80, 3), np.uint8)
    people = torch.tensor([[[40, 10, 0], [20, 30, 0.9], [60, 50, 0.2]], [[np.nan, 1e30, 1]] * 3])
    image = tpd.draw_objects(pixels, people, PAWS, boxes=torch.tensor([[2, 2, 12, 12]]))
    assert locate_color(image, drawing.LEFT_COLOR) == pytest.approx([20, 30], abs=0.5)
    assert locate_color(image, drawing.RIGHT_COLOR) == pytest.approx([60, 50], abs=0.5)
    assert not np.asarray(image)[:20, 30:50].any()
    assert np.asarray(image)[2, 7, 1] > 150
    assert not pixels.any()
    assert not np.asarray(tpd.draw_objects(pixels, np.zeros((0, 3, 3)), PAWS, boxes=[])).any()


@pytest.mark.parametrize(
    "options", [{"samples": 0}, {"samples": [7]}, {"size": 3}, {"size": 10**5}]
)
def test_invalid_samples_or_size_is_rejected(source_directory, options):
    with pytest.raises(tpd.ConfigError, match="samples"):
        tpd.preview(source_directory / "set.json", **options)


@pytest.mark.parametrize("name", ["a.png", "a.JPG"])
def test_command_overwrites_only_an_earlier_sheet(source_directory, tmp_path, name):
    output = tmp_path / name
    arguments = [
        "preview",
        source_directory / "set.json",
        "stride=4",
        "--out",
        output,
        "--size",
        40,
    ]
    heights = []
    for indices in (["--index", 1], ["--index", 1, "--index", 1]):
        run_command(*arguments, *indices)
        with Image.open(output) as sheet:
            heights.append(sheet.height)
    assert heights[0] < heights[1]
    Image.new("RGB", (3, 3)).save(output)
    with pytest.raises(tpd.ConfigError, match="never overwritten"):
        run_command(*arguments, "--overwrite")


def test_caption_rounds_every_number(tmp_path):
    dataset = tpd.TopDownDataset(write_sources(tmp_path) / "set.json")
    inspection = dataset.inspect(0, shift=(0.123456, -0.1), scale=1.23456)
    assert format_caption(dataset, 0, inspection)[1] == "shift (0.123, -0.1)    scale 1.23"


def test_rotated_sample_has_annotated_box_in_source_and_target_box_in_input(tmp_path):
    objects = [make_coco_object(100, (40, 50, 48, 20), [0] * 9)]
    source = write_coco(tmp_path, [np.zeros((128, 128, 3), np.uint8)], objects)
    dataset = tpd.CenterNetDataset(source, crop_size=128, landmarks=False)
    inspection = dataset.inspect(0, degrees=45)
    panels = draw_first_sample(dataset, 128, degrees=45)
    for title, expected in {"source": (40, 50, 88, 70), "input": inspection.boxes[0]}.items():
        red, green, _ = np.moveaxis(np.asarray(panels[title], int), 2, 0)
        rows, columns = np.nonzero(green - red > 50)
        actual = columns.min(), rows.min(), columns.max(), rows.max()
        assert actual == pytest.approx(expected, abs=1.5)
