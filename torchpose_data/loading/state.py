"""A loader's saved cursor, and the validation that it belongs to the dataset."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import ConfigError
from .ordering import BatchOrder, Cursor
from .wrappers import FlatDataset, find_datasets

VERSION = 1
_PROBE_COUNT = 32  # records of each dataset in the fingerprint; part of the format
_RESTART_HINT = "or start a new epoch with set_epoch"


class Fingerprint(NamedTuple):
    """Hashes of the data, independent of its directory, the settings and the decoded pixels."""

    records: str  # the selected indices, and `_PROBE_COUNT` records of each dataset
    labels: str  # all the labels that are in memory


def serialize_state(order: BatchOrder, fingerprint: Fingerprint, cursor: Cursor) -> dict[str, Any]:
    return {
        "version": VERSION,
        **cursor._asdict(),
        "seed": order.seed,
        "shuffle": order.shuffle,
        "samples": order.size,
        "dataset": fingerprint.records,
        "labels": fingerprint.labels,
    }


def deserialize_state(state: object, order: BatchOrder, fingerprint: Fingerprint) -> Cursor:
    expected = serialize_state(order, fingerprint, Cursor(0, 0))
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"state must come from a loader's state_dict(); got {state!r:.200}")
    if state["version"] != VERSION:
        raise ConfigError(
            f"the loader state has version {state['version']!r}, but this release reads "
            f"{VERSION}; upgrade torchpose-data"
        )
    state = {"labels": expected["labels"], **state}  # release 0.1.0 did not save them
    for key, value in expected.items():
        if type(state.get(key)) is not type(value):
            raise ConfigError(f"the loader state is corrupt: {key}={state.get(key)!r:.200}")
    for key in ("samples", "dataset", "labels"):
        if state[key] != expected[key]:
            cause = "labels have been edited; " * (key == "labels")
            raise ConfigError(
                f"the loader state is from a different dataset ({cause}{key}={state[key]}, but "
                f"{expected[key]} here); load the same data, {_RESTART_HINT}. A state saved with "
                'val_fraction by release 0.2.0 or earlier resumes with val_group="image"'
            )
    for key in ("seed", "shuffle"):
        if state[key] != expected[key]:
            raise ConfigError(
                f"{key} must match the loader state; got {expected[key]}. Create the loader with "
                f"{key}={state[key]}, {_RESTART_HINT}"
            )
    cursor = Cursor(state["epoch"], state["position"])
    if cursor.epoch < 0 or not 0 <= cursor.position <= order.size:
        raise ConfigError(f"the loader state is corrupt: {cursor} is out of range")
    return cursor


def compute_fingerprint(flat: FlatDataset) -> Fingerprint:
    digest = blake2b(digest_size=8)
    labels = blake2b(digest_size=8)
    if flat.table is not None:
        digest.update(flat.table[:, :2].astype("<i8").tobytes())
    for dataset in find_datasets(*flat.datasets):
        labels.update(dataset.label_digest())
        count = len(dataset)
        digest.update(b"%d samples" % count)
        indices = np.arange(_PROBE_COUNT if count else 0) * (count - 1) // (_PROBE_COUNT - 1)
        digest.update(b"".join(map(dataset.identity, np.unique(indices).tolist())))
    return Fingerprint(digest.hexdigest(), labels.hexdigest())
