"""Milliseconds a sample on one core, for each feature through each interface.

A cell gives the first epoch and then the second. `check` gives its time for each sample.
"""

import gc
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from timing import use_one_thread
from torch.utils.data import DataLoader
from workloads import Workload, make_parser

import torchpose_data as tpd

BATCH_SIZE = 16
INTERFACES = {
    "`dataset[i]`": lambda dataset: map(dataset.__getitem__, range(len(dataset))),
    "`DataLoader`": lambda dataset: DataLoader(dataset, BATCH_SIZE, shuffle=True),
    "`make_loader`": lambda dataset: tpd.make_loader(dataset, BATCH_SIZE, num_workers=0),
}


def open_encoded_bytes(data):
    people = {path: [a for a in group if a["num_keypoints"]] for path, group in data.people.items()}
    people = {path: group for path, group in people.items() if group}
    source = tpd.Annotations.from_arrays(
        [Path(path).read_bytes() for path in people],
        [np.reshape([a["keypoints"] for a in group], (-1, 17, 3)) for group in people.values()],
        data.document["categories"][0]["keypoints"],
    )
    return partial(tpd.TopDownDataset, source, **data.memory_settings)


def list_features(data):
    """A factory of a dataset for each name."""
    top_down = partial(data.open, tpd.TopDownDataset)
    instances = partial(data.open, tpd.InstanceDataset)
    steps = [tpd.HSVJitter(), tpd.BrightnessContrast(), tpd.Erase()]
    mix = {"source": [data.annotations] * 2, "images": [data.images] * 2, "source_weights": [9, 1]}
    mosaic_parts = tpd.MosaicCrop(crop_size=368), tpd.OpenPoseCodec()
    return {
        "`TopDownDataset`": top_down,
        "with built-in `augment` steps": partial(top_down, augment=steps),
        'with `color="gray"`': partial(top_down, color="gray"),
        "with `scale_by=1.0`": partial(top_down, scale_by=1.0),
        "with `epoch_size`": partial(
            tpd.TopDownDataset, epoch_size=len(data.instances), **mix, **data.memory_settings
        ),
        "from a zip": partial(top_down, images=data.write_archive(".zip")),
        "from a tar": partial(top_down, images=data.write_archive(".tar")),
        "from encoded bytes": open_encoded_bytes(data),
        "`InstanceDataset`": instances,
        'with `data_dtype="uint8"`': partial(instances, data_dtype="uint8"),
        "with `mosaic_prob=0`": partial(instances, mosaic_prob=0),
        "with `max_rotate_degree=10`": partial(instances, max_rotate_degree=10),
        "with `mixup_prob=1`": partial(instances, mixup_prob=1),
        "OpenPose with `MosaicCrop`": partial(data.open, tpd.PoseDataset, *mosaic_parts),
        "OpenPose with `scale_by=1.0`": partial(data.open, tpd.CPMDataset, scale_by=1.0),
    }


def measure_milliseconds(dataset, function):
    start = time.perf_counter()
    function(dataset)
    return 1000 * (time.perf_counter() - start) / len(dataset)


def measure_epochs(make_dataset, iterate):
    def load_epoch(dataset):
        for _ in iterate(dataset):
            pass

    next(iter(iterate(make_dataset())))  # loads the kernels
    gc.collect()  # an earlier dataset's image cache would be shared with this one
    dataset = make_dataset()
    return " / ".join(f"{measure_milliseconds(dataset, load_epoch):.1f}" for _ in range(2))


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--copies", type=int, default=3, help="how many times to use each image")
    parser.add_argument("--only", default="", help="a part of the names of the rows to measure")
    options = parser.parse_args()
    use_one_thread()
    print(f"| | {' | '.join(INTERFACES)} | `check` |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        data = Workload.from_options(Path(directory), options).copy_files(options.copies)
        for name, make_dataset in list_features(data).items():
            if options.only in name:
                cells = [measure_epochs(make_dataset, iterate) for iterate in INTERFACES.values()]
                check = measure_milliseconds(make_dataset(), partial(tpd.check, show=False))
                print(f"| {name} | {' | '.join(cells)} | {check:.1f} |", flush=True)


if __name__ == "__main__":
    main()
