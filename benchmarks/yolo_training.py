"""Train yolo11n-pose on our batches or on those of Ultralytics' loader, and score it.

python benchmarks/yolo_training.py SOURCE ours|ultralytics [--steps N] [--size N] [--seed N]

Both runs have the same initial weights, training images, optimiser, steps and validation.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from itertools import chain, islice, repeat
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader

import torchpose_data as tpd

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from train_yolo import create_network, decode_batch
from training import make_optimiser, step_optimiser

BATCH_SIZE = 8
VAL_FRACTION = 0.2


def write_yolo_files(dataset, directory):
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index in range(len(dataset)):
        image = dataset.source_image(index)
        cv2.imwrite(str(directory / f"images/{index}.png"), image)
        size = np.array(image.shape[1::-1])
        lines = []
        for joints, box, label in zip(*dataset.source.record(index).instances, strict=True):
            start, end = (box.reshape(2, 2) / size).clip(0, 1)
            values = label, *(start + end) / 2, *end - start, *(joints / [*size, 1]).clip(0).flat
            lines.append(" ".join(f"{value:g}" for value in values))
        (directory / f"labels/{index}.txt").write_text("\n".join(lines))


def iterate_ultralytics(dataset, directory):
    from ultralytics.cfg import get_cfg
    from ultralytics.data.dataset import YOLODataset

    write_yolo_files(dataset, directory)
    config = {
        "names": dict(enumerate(dataset.class_names)),
        "nc": dataset.num_classes,
        "channels": 3,
        "kpt_shape": [len(dataset.skeleton.joints), 3],
        "flip_idx": dataset.flipped_joints.tolist(),
    }
    options = {"imgsz": dataset.crop.size[0], "batch_size": BATCH_SIZE, "hyp": get_cfg()}
    yolo_dataset = YOLODataset(
        img_path=str(directory / "images"), data=config, task="pose", **options
    )
    loader = DataLoader(
        yolo_dataset, BATCH_SIZE, True, collate_fn=yolo_dataset.collate_fn, drop_last=True
    )
    return (batch | {"img": batch["img"] / 255} for batch in chain.from_iterable(repeat(loader)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("loader", choices=["ours", "ultralytics"])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--size", type=int, default=160)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    settings = {"crop_size": args.size, "val_fraction": VAL_FRACTION}
    train = tpd.InstanceDataset(args.source, **settings)
    val = tpd.InstanceDataset(args.source, phase="val", meta=True, **settings)
    for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
        seed_generator(args.seed)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["YOLO_CONFIG_DIR"] = directory
        network = create_network(train)
        if args.loader == "ours":
            options = {"seed": args.seed, "endless": True, "drop_last": True, "num_workers": 0}
            batches = map(tpd.flatten_instances, tpd.make_loader(train, BATCH_SIZE, **options))
        else:
            batches = iterate_ultralytics(train, Path(directory))
        optimiser = make_optimiser(network)
        start = time.process_time()
        for step, batch in enumerate(islice(batches, args.steps), 1):
            step_optimiser(optimiser, network(batch)[0].sum() / BATCH_SIZE, step, args.steps)
    print(f"{args.steps} steps on {len(train)} images: {time.process_time() - start:.0f} CPU s")
    network.eval()
    results = []
    with torch.no_grad():
        for batch, meta in DataLoader(val, BATCH_SIZE):
            results += tpd.coco_results(val, decode_batch(val, network, batch.data, meta), meta)
    print(tpd.evaluate(val, results, protocol="ultralytics"))
    print(tpd.evaluate(val, results, kind="boxes"))


if __name__ == "__main__":
    main()
