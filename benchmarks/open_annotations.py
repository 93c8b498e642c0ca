"""Time opening annotations the size of COCO train2017, against `json.load` of the same file.

    python benchmarks/open_annotations.py [--images 118000] [--people 260000]

Each timing is the first call in a fresh process, as it is for a user.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from torchpose_data import TopDownDataset, make_loader
from torchpose_data.skeleton.presets import COCO

HEIGHT, WIDTH = 480, 640
DISTINCT_PEOPLE = 2_000


def make_person(rng):
    """One annotation without its ids. As in COCO, 2% are crowds and 42% have no labelled joint."""
    corner, sides = rng.uniform(0, 240, 2), rng.uniform(20, 240, 2)
    kind = rng.choice(["crowd", "unlabelled", "labelled"], p=[0.02, 0.40, 0.58])
    v = rng.choice(3, (17, 1), p=[0.3, 0.1, 0.6]) * (kind == "labelled")
    keypoints = np.hstack([(corner + rng.random((17, 2)) * sides).astype(int) * (v > 0), v])
    if kind == "crowd":
        edges = np.sort(rng.choice(HEIGHT * WIDTH, 600, replace=False))
        runs = np.diff([0, *edges, HEIGHT * WIDTH])
        segmentation = {"counts": runs.tolist(), "size": [HEIGHT, WIDTH]}
    else:
        points = corner + rng.random((rng.integers(10, 55), 2)) * sides
        segmentation = [points.round(2).ravel().tolist()]
    return {
        "segmentation": segmentation,
        "num_keypoints": int((v > 0).sum()),
        "area": round(sides.prod() / 2, 4),
        "iscrowd": int(kind == "crowd"),
        "keypoints": keypoints.ravel().tolist(),
        "bbox": np.concatenate([corner, sides]).round(2).tolist(),
        "category_id": 1,
    }


def write_annotations(path, images, people):
    rng = np.random.default_rng(0)
    pool = [json.dumps(make_person(rng))[:-1] for _ in range(DISTINCT_PEOPLE)]
    image_ids = rng.integers(images // 2, size=people) * 2  # half of COCO's images have no people
    objects = ", ".join(
        f'{pool[n % len(pool)]}, "image_id": {i}, "id": {n}}}' for n, i in enumerate(image_ids)
    )
    rest = {
        "images": [
            {"id": i, "file_name": f"{i:012d}.jpg", "height": HEIGHT, "width": WIDTH}
            for i in range(images)
        ],
        "categories": [{"id": 1, "name": "person", "keypoints": COCO.stored}],
    }
    path.write_text(f'{json.dumps(rest)[:-1]}, "annotations": [{objects}]}}')


def load_json(path):
    with open(path) as file:
        return json.load(file)


def open_dataset(path):
    return TopDownDataset(path)


def get_loader_state(path):
    """A loader's first state hashes all labels."""
    return make_loader(open_dataset(path), 10).state_dict()


def measure_seconds(function, path):
    start = time.perf_counter()
    result = function(path)  # noqa: F841  (held, so that freeing it is not timed)
    return time.perf_counter() - start


def measure_in_subprocess(function, path):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure_seconds, function, path).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--people", type=int, default=260_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "person_keypoints.json")
        write_annotations(path, arguments.images, arguments.people)
        print(f"{path.stat().st_size / 1e6:.0f} MB")
        for function in (load_json, open_dataset, get_loader_state):
            print(f"{function.__name__}: {measure_in_subprocess(function, path):.2f} s")


if __name__ == "__main__":
    main()
