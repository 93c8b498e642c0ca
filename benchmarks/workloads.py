"""Benchmark data: a COCO directory or generated scenes, in every source format."""

import argparse
import copy
import json
import shutil
import tarfile
import zipfile
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

import torchpose_data as tpd
from torchpose_data.caffe.formats.datum import read_datum
from torchpose_data.caffe.formats.lmdb_reader import LmdbReader
from torchpose_data.tools.demo import write_scenes

ARM_JOINTS = [0, 9, 10, 7, 8, 5, 6]  # FLIC's seven
COCO_IMAGES, DEFAULT_MEMORY_GB = 118_287, 2


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--coco", type=Path, help="a COCO directory; by default, generated scenes")
    parser.add_argument("--split", default="train2017")
    parser.add_argument("--images", type=int, default=50, help="how many images to use")
    return parser


def write_noisy_scenes(directory, count, **options):
    """Stick figures with noise, which makes a JPEG as costly to decode as a photograph's."""
    annotations = write_scenes(directory, count, **options)
    jpeg_flags = [cv2.IMWRITE_JPEG_QUALITY, 94]
    jpeg_flags += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    for path in directory.rglob("*.jpg"):
        cv2.imwrite(path, add_noise(cv2.imread(path), 20), jpeg_flags)
    return json.loads(annotations.read_text()), directory


def add_noise(image, levels):
    noise = np.random.default_rng(0).integers(0, levels, image.shape[:2], np.uint8)
    return cv2.add(image, cv2.merge([noise] * 3))


def scale_annotation(person, scale):
    """A COCO annotation in an image scaled by (x, y), with no segmentation."""
    if (scale == 1).all():
        return person
    return person | {
        "bbox": (np.tile(scale, 2) * person["bbox"]).tolist(),
        "keypoints": (np.reshape(person["keypoints"], (-1, 3)) * [*scale, 1]).ravel().tolist(),
        "area": person["area"] * scale.prod(),
        "segmentation": [],
    }


class Workload:
    """Each property writes its files in `directory` on first access."""

    def __init__(self, directory, document, images):
        directory.mkdir(exist_ok=True)
        self.directory, self.document, self.images = directory, document, images.resolve()
        self.annotations = directory / "annotations.json"
        self.annotations.write_text(json.dumps(document))
        paths = {i["id"]: str(self.images / i["file_name"]) for i in document["images"]}
        self.people = defaultdict(list)
        for person in document["annotations"]:
            self.people[paths[person["image_id"]]].append(person)

    @classmethod
    def generate(cls, directory, count, size=(640, 480), **options):
        return cls(directory, *write_noisy_scenes(directory, count, size=size, **options))

    @classmethod
    def from_options(cls, directory, options):
        if options.coco is None:
            return cls.generate(directory, options.images, people=(1, 6))
        source = options.coco / f"annotations/person_keypoints_{options.split}.json"
        document = json.loads(source.read_text())
        image_ids = set(sorted(image["id"] for image in document["images"])[: options.images])
        document["images"] = [i for i in document["images"] if i["id"] in image_ids]
        document["annotations"] = [a for a in document["annotations"] if a["image_id"] in image_ids]
        return cls(directory, document, options.coco / options.split)

    @property
    def memory_settings(self):
        """A memory limit with the same bytes per image as the default has for all of COCO."""
        return {"memory_limit_gb": DEFAULT_MEMORY_GB * len(self.document["images"]) / COCO_IMAGES}

    def open(self, dataset_class, *parts, **settings):
        settings = {"images": self.images} | self.memory_settings | settings
        return dataset_class(self.annotations, *parts, **settings)

    def reencode(self, name, suffix=".jpg", flags=(), size=None):
        """The same images encoded again, after resizing if `size` is a (width, height)."""
        directory, document = self.directory / name, copy.deepcopy(self.document)
        directory.mkdir()
        scales = {}
        for image in document["images"]:
            pixels, old = cv2.imread(self.images / image["file_name"]), image["width"]
            width, height = size or (image["width"], image["height"])
            scales[image["id"]] = np.array([width / old, height / image["height"]])
            image.update(file_name=f"{image['id']}{suffix}", width=width, height=height)
            pixels = add_noise(cv2.resize(pixels, size), 8) if size else pixels
            cv2.imwrite(directory / image["file_name"], pixels, flags)
        people = document["annotations"]
        document["annotations"] = [scale_annotation(a, scales[a["image_id"]]) for a in people]
        return Workload(directory, document, directory)

    def repeat(self, count):
        """Each image and its people `count` times, with new ids."""
        images, people = [], []
        for _ in range(count):
            ids = {entry["id"]: len(images) + n for n, entry in enumerate(self.document["images"])}
            images += [entry | {"id": ids[entry["id"]]} for entry in self.document["images"]]
            for entry in self.document["annotations"]:
                people.append(entry | {"id": len(people), "image_id": ids[entry["image_id"]]})
        document = self.document | {"images": images, "annotations": people}
        return Workload(self.directory / f"{count} times", document, self.images)

    def copy_files(self, count):
        """As `repeat`, but each repetition has its own file, so none shares a cache entry."""
        document = self.repeat(count).document
        directory = self.directory / f"{count} copies"
        directory.mkdir()
        for image in document["images"]:
            original = self.images / image["file_name"]
            image["file_name"] = f"{image['id']}{original.suffix}"
            shutil.copyfile(original, directory / image["file_name"])
        return Workload(directory, document, directory)

    def write_archive(self, suffix):
        """The path of a new stored ".zip" or a new ".tar" of the images."""
        path = self.directory / f"images{suffix}"
        with (zipfile.ZipFile if suffix == ".zip" else tarfile.TarFile)(path, "w") as archive:
            add_member = archive.write if suffix == ".zip" else archive.add
            for image in self.document["images"]:
                add_member(self.images / image["file_name"], image["file_name"])
        return path

    def tile_joints(self, count):
        """The same people, with their joints repeated up to `count` and chained by limbs."""
        document = copy.deepcopy(self.document)
        for person in document["annotations"]:
            person["keypoints"] = np.resize(person["keypoints"], 3 * count).tolist()
        names = [f"{side}_{n}" for n in range(count // 2) for side in ("left", "right")]
        document["categories"][0].update(
            keypoints=[*names, "middle"][:count], skeleton=[[n, n + 1] for n in range(1, count)]
        )
        return Workload(self.directory / f"{count} joints", document, self.images)

    @cached_property
    def lmdb(self):
        tpd.build_lmdb(self.annotations, self.directory / "lmdb", images=self.images, show=False)
        return self.directory / "lmdb"

    @cached_property
    def baseline_lmdb(self):
        """A copy of the database, and its images' sizes, which the baseline does not parse."""
        records = LmdbReader(shutil.copytree(self.lmdb, self.directory / "baseline_lmdb"))
        return records.name, [read_datum(records.get_value(i))[1:3] for i in range(len(records))]

    @cached_property
    def records(self):
        """The main people, parsed in advance for the baseline."""
        records = []
        for path, people in self.people.items():
            unlabelled = [
                np.int32(polygon).reshape(-1, 2)
                for a in people if not a["num_keypoints"] and not a["iscrowd"]
                for polygon in a["segmentation"]
            ]  # fmt: skip
            for a in (a for a in people if a["num_keypoints"] >= 5 and a["area"] >= 1024):
                group = [a, *(b for b in people if b is not a and b["num_keypoints"])]
                joints = np.float32([b["keypoints"] for b in group]).reshape(-1, 17, 3)
                x, y, w, h = a["bbox"]
                records.append((path, (x + w / 2, y + h / 2), h / 368, joints, unlabelled))
        return records

    @cached_property
    def instances(self):
        """Every labelled person, parsed in advance for the top-down baseline."""
        return [
            (path, np.array(a["bbox"]), np.reshape(a["keypoints"], (17, 3)))
            for path, people in self.people.items()
            for a in people if a["num_keypoints"] and not a["iscrowd"]
        ]  # fmt: skip

    @cached_property
    def poses(self):
        arms = ((path, joints[0, ARM_JOINTS, :2].flat) for path, _, _, joints, _ in self.records)
        return self._write_list(
            "poses", (f"{p} {','.join(map(str, xy))} 0,0,0,0,0 0" for p, xy in arms)
        )

    @cached_property
    def boxes(self):
        def format_line(path, people):
            corners = np.reshape([a["bbox"] for a in people], (-1, 2, 2)).cumsum(1)
            return " ".join([path, *(f"{value:.2f}" for value in corners.flat)])

        return self._write_list("boxes", map(format_line, self.people, self.people.values()))

    @cached_property
    def video(self):
        """600 frames of 640 x 480 that pan over the first image, in MPEG-4."""
        path, image = self.directory / "video.mp4", cv2.imread(next(iter(self.people)))
        writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"mp4v"), 30, (640, 480))
        for n in range(600):
            writer.write(np.roll(cv2.resize(image, (640, 480)), n, axis=1))
        writer.release()
        return path

    def _write_list(self, name, lines):
        path = self.directory / f"{name}.txt"
        path.write_text("\n".join(lines) + "\n")
        return path
