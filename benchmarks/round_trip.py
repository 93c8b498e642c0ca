"""Decode the true labels and score them: the AP of a network that predicted them perfectly.

python benchmarks/round_trip.py person_keypoints.json --images DIR [--boxes instances.json]
"""

import argparse

from torch.utils.data import DataLoader

import torchpose_data as tpd


def decode_targets(dataset, sample, meta):
    """Apply the dataset's decoder to a batch's targets."""
    if isinstance(dataset, tpd.CenterNetDataset):
        return tpd.decode_boxes(dataset, *sample[1:5], meta)
    if isinstance(dataset, tpd.CPMDataset):
        label = dataset.split_label(sample.label)
        return tpd.decode_people(dataset, label.pafs, label.heatmaps, meta)
    return tpd.decode_joints(dataset, sample[1] if len(sample) == 3 else sample[1:3], meta)


def score_targets(dataset):
    results = []
    for sample, meta in DataLoader(dataset, 10):
        results += tpd.coco_results(dataset, decode_targets(dataset, sample, meta), meta)
    return tpd.evaluate(dataset, results)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("people", help="COCO keypoint annotations")
    parser.add_argument("--images", help="the directory of their images")
    parser.add_argument("--boxes", help="COCO annotations with no keypoints, for the box score")
    options = parser.parse_args()
    rows = [(tpd.TopDownDataset, options.people, {})] + [
        (dataset_class, source, {"labels": labels, **settings})
        for dataset_class, source, settings in [
            (tpd.CPMDataset, options.people, {}),
            (tpd.CPMDataset, options.people, {"crop_size": 736}),
            (tpd.CenterNetDataset, options.people, {}),
            (tpd.CenterNetDataset, options.boxes, {}),
        ]
        for labels in ("caffe", "corrected")
        if source
    ]
    print("| dataset | score | settings | AP |\n|---|---|---|--:|")
    for dataset_class, source, settings in rows:
        dataset = dataset_class(source, images=options.images, phase="test", meta=True, **settings)
        score = "keypoints" if dataset.skeleton else "boxes"
        ap = score_targets(dataset).ap
        print(f"| `{dataset_class.__name__}` | {score} | {settings} | {ap:.3f} |")


if __name__ == "__main__":
    main()
