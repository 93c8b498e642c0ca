"""Measure how closely samples agree with those of Caffe and mmpose.

    python benchmarks/parity.py [DIRECTORY...] [--photographs person_keypoints_train2017.json]

Each directory holds recordings of an original pipeline; by default, tests/data/golden. With
`--photographs`, resample="fast" is also compared with resample="caffe" on random training crops,
which needs no recordings and so works on any annotated images.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
import torch

import torchpose_data as tpd

GOLDEN = Path(__file__).resolve().parents[1] / "tests/data/golden"
PATHS = ("source", "images", "root_img_dir", "meanfile")
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
TOLERANCE = 1e-3  # of a target's value


def compare_pixels(actual, expected, blur):
    """Of (3, H, W) grey levels: the PSNR in dB, and the misalignment in pixels by least squares."""
    actual, expected = (image.transpose(1, 2, 0).astype(np.float32) for image in (actual, expected))
    if blur:  # resampling once and twice alias differently
        actual, expected = (cv2.GaussianBlur(image, (0, 0), 1.0) for image in (actual, expected))
    error = (actual - expected)[2:-2, 2:-2]
    gradients = np.stack([np.gradient(expected, axis=a)[2:-2, 2:-2].ravel() for a in (0, 1)], 1)
    shift = np.linalg.lstsq(gradients, error.ravel(), rcond=None)[0]
    return {"psnr": 10 * np.log10(255**2 / max((error**2).mean(), 1e-9)), "shift": np.hypot(*shift)}


def get_dataset_class(case, expected):
    if "weights" in expected:
        return tpd.TopDownDataset
    if "data" in expected:
        return tpd.HeatmapDataset
    return getattr(tpd, case.get("dataset", "CPMLmdbDataset"))


def compare_recording(directory, case, resample):
    expected = dict(np.load(directory / case["expected"]))
    params = {"source": case.get("source")} | case["params"]
    params = {key: directory / value if key in PATHS else value for key, value in params.items()}
    dataset_class, blur = get_dataset_class(case, expected), resample == "fast"
    dataset, index, draws = (
        dataset_class(resample=resample, **params),
        case["index"],
        case["replay"],
    )
    sample = dataset[index] if draws is None else dataset.replay(index, **draws)
    data, targets = sample.data.numpy(), sample._fields[1:]
    errors = [np.abs(getattr(sample, name).numpy() - expected[name]) for name in targets]
    measurements = {}
    if dataset_class is tpd.TopDownDataset:
        if "pixels" in expected:  # mmpose makes one bilinear pass too, so nothing is blurred
            measurements = compare_pixels((data * STD + MEAN) * 255, expected["pixels"], blur=False)
    elif dataset_class is tpd.HeatmapDataset:
        scale = params.get("scale", 1)
        measurements = compare_pixels(data / scale, expected["data"].astype(float) / scale, blur)
    else:
        measurements = compare_pixels(data[:3] * 256 + 128, expected["pixels"], blur)
    if dataset_class is tpd.CPMLmdbDataset:
        weights, *errors = np.split(errors[0], 2)
        measurements["weights"] = weights.mean()
    if "centre" in expected:
        errors.append(np.abs(data[3] - expected["centre"]))
    error = np.concatenate([values.ravel() for values in errors])
    return measurements | {"values": error.size, "mismatches": (~(error <= TOLERANCE)).sum()}


def report_recordings(directory):
    cases = json.loads((directory / "cases.json").read_text())
    for resample in ("fast", "caffe"):
        rows = [compare_recording(directory, case, resample) for case in cases]
        psnr, shift, weights, values, mismatches = (
            [row[name] for row in rows if name in row]
            for name in ("psnr", "shift", "weights", "values", "mismatches")
        )
        print(
            f"{directory.name}, {len(cases)} recordings, {resample}: "
            f"{sum(mismatches)} of {sum(values):,} "
            f"target values differ by over {TOLERANCE}; at worst {min(psnr):.1f} dB, "
            f"{max(shift):.3f} px" + (f", loss weights {max(weights):.4f}" if weights else "")
        )


def report_photographs(source, images, count):
    fast, caffe = (tpd.CPMDataset(source, images=images, resample=r) for r in ("fast", "caffe"))
    torch.manual_seed(0)
    rows = []
    for draw in range(count):
        inspection = fast.inspect(draw % len(fast))
        samples = inspection.sample, caffe.replay(draw % len(fast), **inspection.draws)
        pixels = [sample.data.numpy() * 256 + 128 for sample in samples]
        rows.append([compare_pixels(*pixels, blur)["psnr"] for blur in (True, False)])
    for name, psnr in zip(("blurred", "not blurred"), np.transpose(rows), strict=True):
        low, fifth, median = np.percentile(psnr, (0, 5, 50))
        print(
            f"fast against caffe, {count} crops, {name}: median {median:.1f} dB, "
            f"5th percentile {fifth:.1f}, minimum {low:.1f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", nargs="*", type=Path, help="each with a cases.json")
    parser.add_argument("--photographs", help="annotations with keypoints")
    parser.add_argument("--images", help="their images, if these are not found")
    parser.add_argument("--crops", type=int, default=300)
    args = parser.parse_args()
    for directory in args.directories or sorted(
        path.parent for path in GOLDEN.glob("*/cases.json")
    ):
        report_recordings(directory)
    if args.photographs:
        report_photographs(args.photographs, args.images, args.crops)


if __name__ == "__main__":
    main()
