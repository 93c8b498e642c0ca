"""The cost of each target, interface and file type on one core, relative to the default.

The default is TopDownDataset under the stock DataLoader, in batches of 10. Needs sleap-io.
"""

import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from timing import (
    compare_rates,
    iterate_by_index,
    iterate_make_loader,
    iterate_stock_loader,
    measure_first_epoch,
    measure_rate,
    use_one_thread,
)
from workloads import Workload, make_parser

import torchpose_data as tpd


class CustomCodec(tpd.Codec):
    """As a user might write one, in NumPy: the cell of each joint."""

    def fields(self, skeleton, size):
        return {"cells": tpd.Field((len(skeleton.joints), 2), np.int64)}

    def encode(self, instances, mask, out):
        out["cells"][:] = instances.joints[0, :, :2] // 8 * (instances.joints[0, :, 2:] > 0)


def collate_columns(samples):
    return [torch.stack(column) for column in zip(*samples, strict=True)]


def make_top_down_factory(data, **settings):
    return partial(data.open, tpd.TopDownDataset, **settings)


def iterate_interfaces():
    yield "`dataset[i]`", iterate_by_index
    yield "`make_loader`", iterate_make_loader
    yield "batches of 1", partial(iterate_stock_loader, batch_size=1)
    yield "a custom `collate_fn`", partial(iterate_stock_loader, collate_fn=collate_columns)


def iterate_datasets(data):
    for target in ("msra", "dark", "simcc", "coordinates"):
        yield f'`target="{target}"`', make_top_down_factory(data, target=target)
    yield "a custom codec", make_top_down_factory(data, target=CustomCodec())
    yield "384 x 288", make_top_down_factory(data, crop_size=(384, 288))
    wholebody = data.tile_joints(133)
    yield "384 x 288, 133 joints", make_top_down_factory(wholebody, crop_size=(384, 288))
    dropout = {"CoarseDropout": {"p": 1}}
    yield "`augment`: CoarseDropout", make_top_down_factory(data, augment=[dropout])
    yield "`SinglePersonCPMDataset`", partial(data.open, tpd.SinglePersonCPMDataset)
    yield "`CPMDataset`", partial(data.open, tpd.CPMDataset)
    yield "`CenterNetDataset`, with joints", partial(data.open, tpd.CenterNetDataset)
    two_sources = {"source": [data.annotations] * 2, "images": [data.images] * 2}
    yield (
        "two sources mixed",
        lambda **settings: tpd.TopDownDataset(**two_sources | data.memory_settings | settings),
    )
    for name, files in {
        "4:2:0 JPEG": {},
        "progressive JPEG": {"flags": [cv2.IMWRITE_JPEG_PROGRESSIVE, 1]},
        "1920 x 1080 JPEG": {"size": (1920, 1080)},
        "PNG": {"suffix": ".png"},
    }.items():
        yield name, make_top_down_factory(data.reencode(name.replace(":", ""), **files))
    for name, embed in (("SLEAP package", "user"), ("SLEAP labels on a video", False)):
        yield (
            name,
            partial(tpd.TopDownDataset, write_sleap_labels(data, embed), **data.memory_settings),
        )


def write_sleap_labels(data, embed):
    """An animal on each of 40 frames of the video, in random order, as in a shuffled epoch."""
    import sleap_io as sio

    rng, video = np.random.default_rng(0), sio.load_video(str(data.video))
    skeleton = sio.Skeleton(["left_ear", "right_ear", "tail"])
    path = data.directory / f"{embed}.slp"
    make_instance = partial(sio.Instance.from_numpy, np.array([[200, 150], [250, 200], [350, 300]]))
    frame_indices = rng.choice(len(video), 40, replace=False).tolist()
    frames = [sio.LabeledFrame(video, n, [make_instance(skeleton)]) for n in frame_indices]
    sio.save_slp(sio.Labels(frames), str(path), embed=embed, verbose=False)
    return path


def measure_later_epochs(dataset, batches):
    return measure_rate(batches(dataset), len(dataset), seconds=0.12)


def main():
    options = make_parser(__doc__).parse_args()
    use_one_thread()
    print("| time a sample | first epoch | later epochs | small dataset |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        data = Workload.from_options(Path(directory), options)
        default = make_top_down_factory(data)
        rows = [(name, default, iterate) for name, iterate in iterate_interfaces()]
        rows += [
            (name, make_dataset, iterate_stock_loader)
            for name, make_dataset in iterate_datasets(data)
        ]
        # A distinct memory limit prevents other datasets from sharing this one's image cache.
        reference = default(memory_limit_gb=1.01 * data.memory_settings["memory_limit_gb"])
        measure_reference = partial(measure_later_epochs, reference, iterate_stock_loader)
        print(f"| 1 stands for | | {1000 / measure_reference():.2f} ms | |")
        for name, make_dataset, batches in [("default", default, iterate_stock_loader), *rows]:
            costs = [
                compare_rates(
                    partial(measure_first_epoch, make_dataset, batches), measure_reference
                )[2],
                compare_rates(
                    partial(measure_later_epochs, make_dataset(), batches), measure_reference
                )[2],
                compare_rates(
                    partial(measure_later_epochs, make_dataset(memory_limit_gb=None), batches),
                    measure_reference,
                )[2],
            ]
            print(f"| {name} | {' | '.join(f'{cost:.2f}' for cost in costs)} |", flush=True)


if __name__ == "__main__":
    main()
