"""One annotation set in several formats, and helpers to inspect the LMDBs built from it."""

import json
from pathlib import Path

import lmdb
import numpy as np
from typer.testing import CliRunner

from torchpose_data.caffe.formats.cpm_record import read_metadata
from torchpose_data.caffe.formats.datum import read_datum
from torchpose_data.cli.main import app


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def read_lmdb_values(database):
    """By key, as the lmdb package reads them."""
    with lmdb.open(str(database), readonly=True, lock=False) as env, env.begin() as transaction:
        return dict(transaction.cursor())


def read_lmdb_planes(database):
    return [
        read_datum(memoryview(value)).get_planes() for value in read_lmdb_values(database).values()
    ]


def read_lmdb_metadata(database, joint_count=17):
    return [read_metadata(planes[3], joint_count) for planes in read_lmdb_planes(database)]


def write_edited_copy(path, edit, name="edited.json"):
    """A copy of a JSON file beside it, after `edit` has changed its content in place."""
    content = json.loads(Path(path).read_text())
    edit(content)
    Path(path).with_name(name).write_text(json.dumps(content))
    return Path(path).with_name(name)


def convert_to_yolo(coco, images, output, **config):
    """A COCO file without its crowds, as YOLO; as YOLO-pose if it has keypoints."""
    content = json.loads(Path(coco).read_text())
    classes = [category["id"] for category in content["categories"]]
    for kind in ("images", "labels"):
        (output / kind / "train").mkdir(parents=True)
    for n, image in enumerate(content["images"]):
        name, size = f"{n:06d}", [image["width"], image["height"]]
        file = Path(images, image["file_name"])
        (output / "images/train" / (name + file.suffix)).symlink_to(file)
        objects = [o for o in content["annotations"] if o["image_id"] == image["id"]]
        rows = [_format_yolo_row(o, classes, size) for o in objects if not o.get("iscrowd")]
        (output / "labels/train" / f"{name}.txt").write_text("".join(rows))
    first = content["categories"][0]
    if first.get("keypoints"):
        config = {"kpt_shape": [len(first["keypoints"]), 3]} | config
    names = [category["name"] for category in content["categories"]]
    (output / "data.yaml").write_text(
        json.dumps({"train": "images/train", "names": names} | config)
    )
    return output / "data.yaml"


def _format_yolo_row(entry, classes, size):
    corner, sides = np.reshape(entry["bbox"], (2, 2)) / size
    points = np.reshape(entry.get("keypoints", []), (-1, 3)) / [*size, 1]
    numbers = [classes.index(entry["category_id"]), *(corner + sides / 2), *sides, *points.flat]
    return " ".join(f"{number:.12g}" for number in numbers) + "\n"
