"""`write_predictions`: DeepLabCut's CSV, SLEAP's labels file and COCO results."""

import csv
import itertools
import json
import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from ...codecs.outputs import Detections
from ...core.errors import ConfigError
from ...images.arrays import ArrayFrame
from ...images.video import Video, VideoFrame
from ...inference.coco import ANY_CATEGORY, coco_results
from ...inference.tracking import Predictions
from ...samples import Meta
from ...sources.unlabelled import UnlabelledImages
from ..output import stage_file

_PRODUCER = "torchpose_data"  # marks a file as replaceable
_NO_FILE = "arrays"  # the video name for frames that came from memory
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_predictions(predictions: Predictions, path: str | os.PathLike[str]) -> Path:
    """Write the result of `predict_poses` in the format of the path's suffix.

    An existing file is replaced only if this function wrote it.

    Args:
        predictions: from `predict_poses`.
        path: `.csv` for DeepLabCut's table, `.slp` for SLEAP's labels, or `.json` for COCO results.

    Returns:
        The path.

    Example:
        >>> like = tpd.TopDownDataset("demo/train.json").describe()
        >>> model = torch.nn.Conv2d(3, 17, 4, stride=4)
        >>> predictions = tpd.predict_poses(model, np.zeros((60, 80), np.uint8), like)
        >>> tpd.write_predictions(predictions, "predictions.csv").name
        'predictions.csv'
    """
    path = Path(path)
    if not isinstance(predictions, Predictions):
        raise ConfigError(f"predictions must be a Predictions; got a {type(predictions).__name__}")
    if (file_format := _FORMATS.get(path.suffix.lower())) is None:
        raise ConfigError(f"{path}: the suffix must be one of {', '.join(_FORMATS)}")
    if file_format.needs_joints and predictions.dataset.skeleton is None:
        raise ConfigError(f"{path}: this format needs joints; write boxes to a .json file")
    with stage_file(path, overwrite=True, is_previous_output=file_format.is_output) as staged:
        file_format.write(predictions, staged)
    return path


def _get_source(predictions: Predictions) -> UnlabelledImages:
    return cast(UnlabelledImages, predictions.dataset.source)


def _write_deeplabcut(predictions: Predictions, path: Path) -> None:
    """A row for each frame, and x, y and likelihood columns for each track and joint."""
    names = _get_frame_names(predictions)
    tracks = map(_escape_formula, predictions.track_names)
    joints = map(_escape_formula, predictions.dataset.skeleton.joints)
    columns = itertools.product([_PRODUCER], tracks, joints, ["x", "y", "likelihood"])
    header = list(zip(("scorer", "individuals", "bodyparts", "coords"), *columns, strict=True))
    # Readers recognise the single-animal layout by a frame number in the fourth row.
    is_single_animal = len(predictions.track_names) == 1 and isinstance(names, range)
    if is_single_animal and not predictions.dataset.label_statistics.has_identities:
        del header[1]
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(header)
        for name, frame in zip(names, predictions.joints, strict=True):
            cells = [f"{value:.3f}" if value == value else "" for value in frame.ravel().tolist()]
            writer.writerow([_escape_formula(str(name)), *cells])


def _get_frame_names(predictions: Predictions) -> range | Iterator[str]:
    """Frame numbers for one video or for arrays; otherwise locations relative to their root."""
    images = _get_source(predictions).images
    heads = [part[0] for part in images.parts]
    is_one_video = len(heads) == 1 and isinstance(heads[0], VideoFrame)
    if is_one_video or all(isinstance(image, ArrayFrame) for image in heads):
        return range(len(images))
    root = os.path.commonpath([os.path.dirname(os.path.abspath(str(image))) for image in heads])
    return (str(image).removeprefix(root + os.sep) for image in images)


def _escape_formula(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from evaluating the cell."""
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text


def _write_sleap(predictions: Predictions, path: Path) -> None:
    if find_spec("sleap_io") is None:
        raise ConfigError("writing .slp needs sleap-io; run `pip install sleap-io`")
    import h5py
    import sleap_io

    skeleton = predictions.dataset.skeleton
    sleap_skeleton = sleap_io.Skeleton(
        list(skeleton.joints),
        edges=[tuple(limb) for limb in skeleton.drawn_limbs.tolist()],
        symmetries=[tuple(pair) for pair in skeleton.mirror_pairs],
    )
    tracks = [sleap_io.Track(name) for name in predictions.track_names]
    videos = []
    frames: list[Any] = []
    for filename, frame_count in _list_videos(predictions):
        videos.append(sleap_io.Video(filename, open_backend=filename != _NO_FILE))
        for frame_index in range(frame_count):
            joints, scores = predictions.joints[len(frames)], predictions.scores[len(frames)]
            instances = [
                sleap_io.PredictedInstance.from_numpy(
                    points[:, :2], sleap_skeleton, points[:, 2], score=score, track=track
                )
                for points, score, track in zip(joints, scores.tolist(), tracks, strict=True)
                if np.isfinite(points).any()
            ]
            # Empty frames are written too: readers take the last one for the video's length.
            frames.append(sleap_io.LabeledFrame(videos[-1], frame_index, instances))
    labels = sleap_io.Labels(frames, videos, [sleap_skeleton], tracks)
    sleap_io.save_slp(labels, str(path), verbose=False)
    # Saving from SLEAP drops this attribute, unlike `provenance`, so proofreading is never lost.
    with h5py.File(path, "r+") as file:
        file.attrs["producer"] = _PRODUCER


def _list_videos(predictions: Predictions) -> Iterator[tuple[str | list[str], int]]:
    """SLEAP's filename and frame count for each video, and for each run of images or arrays."""
    parts = _get_source(predictions).images.parts
    for image_type, group in itertools.groupby(parts, lambda part: type(part[0])):
        if image_type is VideoFrame:
            yield from ((cast(Video, video).path, len(video)) for video in group)
        else:
            names = [str(part[0]) for part in group]
            yield names if image_type is str else _NO_FILE, len(names)


def _is_sleap_output(path: Path) -> bool:
    import h5py

    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return str(file.attrs.get("producer")) == _PRODUCER


def _write_coco(predictions: Predictions, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        for count, record in enumerate(_iterate_coco_records(predictions)):
            file.write(",\n" * bool(count) + json.dumps({"producer": _PRODUCER} | record))
        file.write("]\n")


def _iterate_coco_records(predictions: Predictions) -> Iterator[dict[str, Any]]:
    dataset = predictions.dataset
    source = _get_source(predictions)
    categories = source.categories
    ids = {category.name: category.id for category in categories}
    with_joints = [category for category in categories if category.labelled]
    default_id = with_joints[0].id if len(with_joints) == 1 else ANY_CATEGORY
    for index, image_id in enumerate(source.ids.tolist()):
        image = source.images[index]
        extra = {"file_name": os.path.basename(image)} if isinstance(image, str) else {}
        meta = Meta(torch.tensor([index]), [image_id], torch.eye(2, 3)[None])
        for track in np.flatnonzero(np.isfinite(predictions.scores[index])).tolist():
            arrays = predictions.joints, predictions.boxes, predictions.scores
            joints, boxes, scores = (np.nan_to_num(a[index, track, None]) for a in arrays)
            detections = Detections(joints, boxes, scores, np.zeros(1, np.int64), image_id)
            category_id = ids.get(predictions.class_names[track] or "", default_id)
            (record,) = coco_results(dataset, [detections], meta, category_id=category_id)
            yield record | {"track_id": track} | extra


def _has_prefix(*prefixes: str) -> Callable[[Path], bool]:
    def is_output(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(64).startswith(tuple(map(str.encode, prefixes)))

    return is_output


class _Format(NamedTuple):
    write: Callable[[Predictions, Path], None]
    is_output: Callable[[Path], bool]
    needs_joints: bool = True


_FORMATS = {
    ".csv": _Format(_write_deeplabcut, _has_prefix(f"scorer,{_PRODUCER},")),
    ".slp": _Format(_write_sleap, _is_sleap_output),
    ".json": _Format(_write_coco, _has_prefix(f'[{{"producer": "{_PRODUCER}"', "[]"), False),
}
