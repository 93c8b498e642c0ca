"""The default dataset type for a source that a command is given."""

import os
import re
from pathlib import Path
from typing import Any

from ..annotations.detection import SUPPORTED_FORMATS, SourceFile
from ..annotations.model import Annotations
from ..caffe.formats import cpm_record
from ..caffe.formats.lmdb_reader import LmdbReader
from ..core.errors import ConfigError, DataError
from ..skeleton.presets import MPII

SOURCE_HINT = f"pass an experiment's YAML, an LMDB, a list, {SUPPORTED_FORMATS}"
_YOLO_ROW = re.compile(rb"\s*\d+([ \t]+[01]\.\d+){4}\s")  # a class, then fractions
_NUMERIC_CHARACTERS = b"0123456789.,+-eE \t"


def is_experiment_file(path: Path) -> bool:
    file = SourceFile(path)
    if not (file.is_file or file.is_directory or os.path.exists(path)):
        raise DataError(f"{path}: does not exist; {SOURCE_HINT}")
    if file.kind == "experiment" and "joints" in file.yaml:
        raise ConfigError(f"{path}: is a skeleton; use it with --skeleton, and {SOURCE_HINT}")
    return file.kind == "experiment"


def infer_dataset_settings(
    source: Path | str | Annotations, dataset_type: object, storage_options: Any = None
) -> dict[str, Any]:
    """The type and settings that `source` implies. An explicit `dataset_type` takes precedence."""
    try:
        settings = (
            _infer_from_file(SourceFile(source, storage_options))
            if isinstance(source, Path | str)
            else {"type": "CPMDataset"}
        )
    except DataError:
        if dataset_type is None:
            raise
        return {}
    return settings if dataset_type in (None, settings["type"]) else {}


def _infer_from_file(file: SourceFile) -> dict[str, Any]:
    path = Path(file.path)
    if file.kind == "lmdb":
        return _infer_from_database(LmdbReader(path))
    if file.kind == "annotations":
        return {"type": "CPMDataset" if file.has_keypoints() else "CenterNetDataset"}
    if file.is_directory:
        candidates = " or ".join(map(str, sorted(path.glob("*.json"))[:3]))
        hint = f"did you mean {candidates}?" if candidates else SOURCE_HINT
        raise DataError(
            f"{path}: is a directory with no data.mdb, data.yaml or labeled-data; {hint}"
        )
    if not file.is_file:
        raise DataError(f"{path}: is a pipe or a device, not a regular file; {SOURCE_HINT}")
    if b"\0" in file.head:
        raise DataError(f"{path}: is neither UTF-8 text nor an LMDB; {SOURCE_HINT}")
    if file.suffix in (".prototxt", ".pt", ".pbtxt"):
        raise ConfigError(f"{path}: make an experiment of it with `torchpose-data import-prototxt`")
    if _YOLO_ROW.match(file.head):
        raise DataError(f"{path}: holds one image's YOLO labels; pass the dataset's data.yaml")
    # A pose list separates its numbers with commas, and a box list with spaces.
    line = next(filter(bytes.strip, file.head.splitlines()), b"")
    is_pose_list = b"," in line[len(line.rstrip(_NUMERIC_CHARACTERS)) :]
    return {"type": "HeatmapDataset" if is_pose_list else "CenterNetDataset"}


def _infer_from_database(database: LmdbReader) -> dict[str, Any]:
    cpm_record.validate_supported(database)
    datum = cpm_record.read_first_datum(database)
    if not cpm_record.is_record(datum):
        return {"type": "DatumLmdbDataset"}
    settings = {"type": "SinglePersonCPMDataset" if datum.channels == 4 else "CPMLmdbDataset"}
    has_skeleton = database.file.with_name(cpm_record.SKELETON_FILE).exists()
    is_mpii = cpm_record.read_dataset_name(datum).upper().startswith("MPI") and not has_skeleton
    return settings | ({"np_in_lmdb": len(MPII.stored)} if is_mpii else {})
