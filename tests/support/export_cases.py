"""Small experiments of every dataset, and the blobs that Caffe must see in their exports."""

import itertools

import numpy as np

from tests.support import synthetic
from tests.support.synthetic import COUNT
from torchpose_data.experiment import experiment_from

FORMATS = ("hdf5", "lmdb", "binaryproto")
BATCH = 3  # no divisor of COUNT
_CROP = {"crop_size_x": 48, "crop_size_y": 32, "center_perterb_max": 10}
_CENTERNET = {"type": "CenterNetDataset", "crop_size": [32, 48], "flip_prob": 0.5}
_MAPS = {"centermap": (1, 8, 12), "xy_offset": (2, 8, 12), "wh": (2, 8, 12)}

# name: the dataset's settings, and the tops of the Caffe layer with one sample's shapes
CASES = {
    "coco": (
        {"type": "CPMLmdbDataset", "source": "coco"} | _CROP,
        {"data": (6, 32, 48), "label": (114, 4, 6)},
    ),
    "mpii": (
        {"type": "CPMLmdbDataset", "source": "mpii", "num_parts": 43} | _CROP,
        {"data": (5, 32, 48), "label": (88, 4, 6)},
    ),
    "annotations": (
        {"type": "CPMDataset", "source": "set.json", "target_dist": 0.1} | _CROP,
        {"data": (6, 32, 48), "label": (20, 4, 6)},
    ),
    "heatmap": (
        {"type": "HeatmapDataset", "source": "poses.txt", "cropsize": 72, "outsize": 32}
        | {"label_height": 8, "label_width": 16},
        {"data": (3, 32, 32), "label": (3, 8, 16)},
    ),
    "landmarks": (
        _CENTERNET | {"source": "set.json"},
        {"data": (3, 32, 48), **_MAPS, "pts_offset": (6, 8, 12), "mask": (4, 8, 12)},
    ),
    "boxes": (
        _CENTERNET | {"source": "set.json", "landmarks": False},
        {"data": (3, 32, 48), **_MAPS, "mask": (1, 8, 12)},
    ),
    "datum": (
        {"type": "DatumLmdbDataset", "source": "datums", "crop_size": 80, "mirror": True},
        {"data": (3, 80, 80), "label": ()},
    ),
}


def write_sources(directory):
    rng = np.random.default_rng(0)
    synthetic.write_sources(directory)
    coco = [synthetic.people(synthetic.crowd(rng, 2)) for _ in range(COUNT)]
    mpii = [synthetic.people(synthetic.crowd(rng, 2, 16), dataset="MPI") for _ in range(COUNT)]
    synthetic.write_records(directory / "coco", *coco)
    image = synthetic.make_texture(rng, 96, 128)
    synthetic.write_lmdb(
        directory / "mpii", (synthetic.serialize_record(image, metadata) for metadata in mpii)
    )
    return directory


def make_experiment(case, directory, **overrides):
    loader = {"batch_size": BATCH, "num_workers": 0}
    mapping = {"seed": 5, "dataset": CASES[case][0], "loader": loader}
    return experiment_from(mapping, directory, overrides)


def load_samples(experiment, tops, count, split=None):
    """Return samples in training order across epochs, with missing channels zero-padded."""
    loader = experiment.loader(split)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    rows = ({top: getattr(b, top)[i] for top in tops} for b in batches for i in range(len(b.data)))
    samples = [
        {top: np.array(tensor.tolist(), np.float32) for top, tensor in row.items()}
        for row in itertools.islice(rows, count)
    ]
    for sample in samples:
        missing = tops["data"][0] - len(sample["data"])
        sample["data"] = np.pad(sample["data"], [(0, missing), (0, 0), (0, 0)])
    return samples


def stack_samples(samples):
    return {top: np.stack([sample[top] for sample in samples]) for top in samples[0]}


def assert_blobs_equal(actual, expected):
    """Compare two lists of {top: array} bitwise, including the order of the tops."""

    def get_fingerprints(items):
        arrays = ([(top, np.asarray(values)) for top, values in item.items()] for item in items)
        return [[(top, a.dtype, a.shape, hash(a.tobytes())) for top, a in item] for item in arrays]

    assert get_fingerprints(actual) == get_fingerprints(expected)
