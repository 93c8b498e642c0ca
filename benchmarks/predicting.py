"""Decoding and scoring against making the batches; ImageDataset and check against OpenCV."""

import multiprocessing
import tempfile
from functools import partial
from pathlib import Path

import cv2
import torch
from round_trip import decode_targets
from timing import measure_min_seconds, use_one_thread
from torch.utils.data import DataLoader
from workloads import Workload, make_parser

import torchpose_data as tpd

NOISE = 0.01  # added to the targets, because a network's output maps are never all zero


def iterate_datasets(data):
    wholebody, test = data.tile_joints(133), {"phase": "test", "meta": True}
    for target in ("udp", "msra", "dark", "simcc"):
        yield f"`{target}`", partial(data.open, tpd.TopDownDataset, target=target, **test)
    for target in ("udp", "simcc"):
        large = {"target": target, "crop_size": (384, 288), **test}
        yield f"`{target}`, 133 joints", partial(wholebody.open, tpd.TopDownDataset, **large)
    for dataset_class in (tpd.CPMDataset, tpd.CenterNetDataset):
        yield f"`{dataset_class.__name__}`", partial(data.open, dataset_class, **test)


def load_epoch(dataset, workers=0):
    for _ in DataLoader(dataset, 10, num_workers=workers):
        pass


def measure_seconds_per_sample(make_dataset):
    """To make batches from JPEGs and from memory, to decode them, and to write COCO's records."""
    dataset = make_dataset()
    batches = [
        (type(sample)(*(tensor + NOISE * torch.randn_like(tensor) for tensor in sample)), meta)
        for sample, meta in DataLoader(dataset, 10)
    ]
    decoded = [(decode_targets(dataset, sample, meta), meta) for sample, meta in batches]
    steps = (
        partial(load_epoch, dataset),
        partial(load_epoch, make_dataset(memory_limit_gb=None)),
        lambda: [decode_targets(dataset, *batch) for batch in batches],
        lambda: [tpd.coco_results(dataset, *batch) for batch in decoded],
    )
    return [measure_min_seconds(step) / len(dataset) for step in steps]


def measure_scoring_seconds(data, copies=100):
    """Seconds per person, with enough `copies` that the fixed cost of a call is negligible."""
    repeated = data.repeat(copies)
    dataset = repeated.open(tpd.TopDownDataset, phase="test")
    results = [
        {**person, "score": 1 / (n + 1), "keypoints": [v + 3 for v in person["keypoints"]]}
        for n, person in enumerate(repeated.document["annotations"])
        if person["num_keypoints"]
    ]
    return measure_min_seconds(lambda: tpd.evaluate(dataset, results)) / len(results)


def read_video(path):
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    while capture.read()[0]:
        pass


def iterate_opencv_comparisons(data, video):
    """Each name, our function, and one that only decodes the same images with OpenCV."""
    like, repeated = data.open(tpd.CPMDataset).describe(), data.repeat(5)
    paths = [data.images / image["file_name"] for image in repeated.document["images"]]
    labelled = 5 * list({path for path, _, _ in data.instances})  # `check` reads no others

    def read_images(paths):
        for path in paths:
            cv2.imread(path)

    for name, source, baseline in (
        ("JPEGs", paths, partial(read_images, paths)),
        ("a video", video, partial(read_video, video)),
    ):
        for workers in (0, 2):
            candidate = partial(load_epoch, tpd.ImageDataset(source, like=like), workers)
            yield f"`ImageDataset`, {name}, {workers} workers", candidate, baseline
    check = partial(tpd.check, repeated.open(tpd.TopDownDataset, memory_limit_gb=0), show=False)
    yield "`check`", check, partial(read_images, labelled)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--video", type=Path, help="by default, a short generated one")
    options = parser.parse_args()
    use_one_thread()
    multiprocessing.set_start_method("fork")  # as in `make_loader`; others import torch again
    print("| us a sample | making | from memory | decoding | `coco_results` |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        data = Workload.from_options(Path(directory), options)
        for name, make_dataset in iterate_datasets(data):
            measurements = (
                f"{1e6 * seconds:,.0f}" for seconds in measure_seconds_per_sample(make_dataset)
            )
            print(f"| {name} | {' | '.join(measurements)} |", flush=True)
        for count, workload in ((17, data), (133, data.tile_joints(133))):
            seconds = measure_scoring_seconds(workload)
            print(f"`evaluate`, {count} joints: {1e6 * seconds:.0f} us a person")
        print("\n| | time, OpenCV's = 1 |\n|---|--:|")
        for name, candidate, baseline in iterate_opencv_comparisons(
            data, options.video or data.video
        ):
            ratio = measure_min_seconds(candidate, 2) / measure_min_seconds(baseline, 2)
            print(f"| {name} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
