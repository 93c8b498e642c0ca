"""Which kind of source a path is, and which annotation format it has."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from ..caffe.formats.lmdb_reader import MAGIC
from ..core.errors import DataError
from ..storage.archives import enter_top_directory
from ..storage.factory import Specifier, StorageOptions, is_archive, is_url, open_location
from ..storage.files import AnyPath, is_directory, is_file, open_file, path_exists
from ..storage.location import Location, StorageError
from ..storage.text.json_file import JsonFile
from ..storage.text.text_file import open_text
from ..storage.text.yaml_file import has_yaml_suffix, read_yaml
from .formats import coco, deeplabcut, mpii, openpose, sleap, yolo
from .model import Annotations

SUPPORTED_FORMATS = (
    "COCO, OpenPose or MPII JSON, a YOLO data.yaml, a DeepLabCut project or a SLEAP .slp"
)

_HEAD_BYTES = 2**16
_ROBOFLOW_FILE = "_annotations.coco.json"
_ROBOFLOW_TRAIN = f"train/{_ROBOFLOW_FILE}"
_KEYPOINTS = re.compile(rb'"keypoints"\s*:\s*\[[\[\s]*(?:"?[-\d]|null|NaN)|"joint_self"')
_TABLE_HEADER = re.compile(r"[^\n]*[,;\t] *\"?[A-Za-z][^,;\t\n]*\n")
_NDJSON_HEADER = re.compile(r'\s*\{[^\n]*"type"\s*:\s*"dataset"[^\n]*\}\s*\n\s*\{')
_EXPORT_HINT = "export it as COCO keypoints, or use Annotations.from_arrays"


class SourceFile:
    """A path whose content is inspected lazily, and at most once."""

    def __init__(self, source: Specifier, options: StorageOptions | None = None) -> None:
        self.path = open_location(source, options)
        self.is_export = False  # Roboflow's COCO export, whose `train` file is then `path`
        if is_directory(self.path):
            roots = dict.fromkeys([self.path, enter_top_directory(self.path)])
            files = (root / name for root in roots for name in ("data.yaml", _ROBOFLOW_TRAIN))
            self.path = next(filter(is_file, files), [*roots][-1])
            self.is_export = self.path.name == _ROBOFLOW_FILE
        self.is_directory = is_directory(self.path)
        self.is_file = not self.is_directory and is_file(self.path)
        self.is_yaml = not self.is_directory and has_yaml_suffix(self.path)
        self.suffix = "" if self.is_directory else self.path.suffix.lower()

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def head(self) -> bytes:
        """The start of the file; empty if it cannot be read."""
        try:
            with open_file(self.path) as file:
                return file.read(_HEAD_BYTES).removeprefix(BOM_UTF8)
        except StorageError:
            raise
        except (OSError, ValueError):
            return b""

    @property
    def text(self) -> str:
        return self.head.decode("utf-8", "replace")

    @cached_property
    def yaml(self) -> dict[Any, Any]:
        content = read_yaml(self.path) if self.is_yaml and self.is_file else None
        return content if isinstance(content, dict) else {}

    @cached_property
    def json(self) -> JsonFile:
        return JsonFile(self.path)

    @cached_property
    def json_keys(self) -> set[str]:
        """The keys of a JSON object, or of the first object in a JSON list."""
        if self.suffix != ".json" and not self.head.lstrip().startswith((b"{", b"[")):
            return set()
        if self.json.keys is not None:
            return set(self.json.keys)
        if not (records := self.json.decode(list[msgspec.Raw])):
            raise DataError(f"{self.path}: has no records")
        try:
            return set(msgspec.json.decode(records[0], type=dict[str, msgspec.Raw]))
        except (ValueError, msgspec.DecodeError):
            return set()

    @cached_property
    def header_format(self) -> "AnnotationFormat | None":
        """The format, if it is evident without parsing JSON, which may take seconds."""
        return next((entry for entry in _HEADER_FORMATS if entry.matches(self)), None)

    @cached_property
    def kind(self) -> Literal["lmdb", "annotations", "experiment", "other"]:
        """Any YAML file that is not annotations is an experiment. List files are "other"."""
        if isinstance(self.path, Location):
            return "annotations"
        has_magic = MAGIC.to_bytes(4, "little") in self.head[:32]
        if self.suffix == ".mdb" or has_magic or path_exists(self.path / "data.mdb"):
            return "lmdb"
        if self.suffix == ".json" or self.header_format or (self.is_yaml and not self.is_file):
            return "annotations"
        return "experiment" if self.is_yaml else "other"

    def find_split_file(self, split: str) -> AnyPath | None:
        """The annotations of a split of Roboflow's COCO export."""
        path = self.path.parent.parent / {"val": "valid"}.get(split, split) / _ROBOFLOW_FILE
        return path if is_file(path) else None

    def has_split(self, split: str) -> bool:
        if self.is_export:
            return self.find_split_file(split) is not None
        return self.header_format is YOLO and yolo.YoloConfig(self.path).has_split(split)

    @property
    def defines_splits(self) -> bool:
        return self.is_export or self.header_format is YOLO

    def has_keypoints(self) -> bool:
        """Whether these annotations have more than boxes."""
        if self.header_format or self.suffix != ".json":
            return self.header_format is not YOLO or bool(self.yaml.get("kpt_shape"))
        if self.head.lstrip().startswith(b"["):  # OpenPose's records, or MPII's
            return True
        with open_text(self.path, "JSON") as file:  # searched, to avoid parsing it twice
            return bool(_KEYPOINTS.search(file.buffer.read()))

    def detect_format(self) -> "AnnotationFormat":
        """The first matching format. Raises a DataError that describes the path if none does."""
        if self.is_directory or self.is_file:
            json_formats = (entry for entry in _JSON_FORMATS if entry.matches(self))
            if entry := self.header_format or next(json_formats, None):
                return entry
        raise DataError(f"{self.path}: {self._describe_mismatch()}")

    def _describe_mismatch(self) -> str:
        if self.kind == "lmdb":
            return "is an LMDB, not annotations; CPMLmdbDataset reads OpenPose's"
        if self.is_directory:
            return f"is a directory with no data.yaml and no labeled-data; pass {SUPPORTED_FORMATS}"
        if not (self.is_file or os.path.exists(self.path)):
            return f"does not exist; pass {SUPPORTED_FORMATS}"
        if not self.is_file:
            return "is a pipe or a device, not a regular file"
        if any(isinstance(self.yaml.get(key), dict) for key in ("dataset", "train", "val", "test")):
            return "is an experiment, not annotations; pass the file that is its `source`"
        if self.is_yaml:
            return (
                "has no `names`, as a YOLO data.yaml has, and no `bodyparts`, as DeepLabCut's has"
            )
        if self.json_keys:
            return (
                "is neither COCO JSON (with `images` and `annotations`) nor OpenPose JSON (with "
                f"`root`) nor MPII's: its keys are {sorted(self.json_keys)!r:.200}; {_EXPORT_HINT}"
            )
        return (
            f"is in no supported format; pass {SUPPORTED_FORMATS}, or use Annotations.from_arrays"
        )


class AnnotationFormat(NamedTuple):
    name: str
    matches: Callable[[SourceFile], object]
    # Takes the path or the parsed JSON, the image directory, `exif` and the `option` as a keyword.
    load: Callable[..., Annotations] | None = None
    option: str = ""
    hint: str = _EXPORT_HINT  # for a format that has no `load`


def is_annotation_source(source: object) -> bool:
    """Whether `source` is for `open_annotations`: not a list file, an LMDB or an experiment."""
    if not isinstance(source, str | os.PathLike) or is_url(source) or is_archive(source):
        return True
    return SourceFile(source).kind == "annotations"


def is_database(source: object) -> bool:
    return isinstance(source, Path) and not is_archive(source) and SourceFile(source).kind == "lmdb"


def defines_splits(source: object, options: StorageOptions | None = None) -> bool:
    """Whether `source` is or contains a data.yaml, or is Roboflow's COCO export."""
    return isinstance(source, str | os.PathLike) and SourceFile(source, options).defines_splits


def has_validation_split(source: object, options: StorageOptions | None = None) -> bool:
    return isinstance(source, str | os.PathLike) and SourceFile(source, options).has_split("val")


def _is_deeplabcut(file: SourceFile) -> object:
    if file.is_directory:
        return deeplabcut.is_project_directory(file.path)
    if file.suffix in (".csv", ".tsv", ".txt"):
        return file.path.name.startswith("CollectedData") or deeplabcut.FIRST_ROW.search(file.text)
    # The search comes first, because DeepLabCut sometimes writes invalid YAML.
    is_config = file.is_yaml and re.search(r"^video_sets:", file.text, re.MULTILINE)
    return is_config or {"bodyparts", "multianimalbodyparts"} & set(file.yaml)


def _is_table(file: SourceFile) -> object:
    is_text = file.suffix in (".csv", ".tsv")
    return _TABLE_HEADER.match(file.text) if is_text else file.suffix == ".xlsx"


def _is_label_studio(file: SourceFile) -> object:
    keys = file.json_keys
    return {"data", "annotations"} <= keys or {"annotation_id", "annotator"} & keys


def _match_suffix(*suffixes: str) -> Callable[[SourceFile], bool]:
    return lambda file: file.suffix in suffixes


def _match_keys(*keys: str) -> Callable[[SourceFile], object]:
    return lambda file: file.json_keys.intersection(keys)


YOLO = AnnotationFormat(
    "a YOLO data.yaml",
    lambda file: {"names", "nc", "kpt_shape"} & set(file.yaml),
    yolo.load_yolo,
    "split",
)
OPENPOSE = AnnotationFormat(
    "OpenPose JSON", _match_keys("root", "joint_self", "img_paths"), openpose.load_openpose, "masks"
)
_HEADER_FORMATS = (
    AnnotationFormat("DeepLabCut's", _is_deeplabcut, deeplabcut.load_deeplabcut),
    YOLO,
    AnnotationFormat(
        "SLEAP's, in an archive or behind a URL",
        lambda file: file.suffix == ".slp" and isinstance(file.path, Location),
        hint="pass a local copy",
    ),
    AnnotationFormat("SLEAP's", _match_suffix(".slp"), sleap.load_sleap),
    AnnotationFormat(
        "NDJSON, such as Ultralytics' export",
        lambda file: file.suffix in (".ndjson", ".jsonl") or _NDJSON_HEADER.match(file.text),
        hint="convert it with Ultralytics' convert_ndjson_to_yolo, and pass the data.yaml",
    ),
    AnnotationFormat(
        "CVAT's XML", lambda file: file.suffix == ".xml" and "<annotations" in file.text
    ),
    AnnotationFormat("XML, such as Pascal VOC's", _match_suffix(".xml")),
    AnnotationFormat("MATLAB's format", _match_suffix(".mat"), hint="for MPII, pass mmpose's JSON"),
    AnnotationFormat("compressed", _match_suffix(".gz", ".7z", ".rar"), hint="unpack it"),
    AnnotationFormat(
        "HDF5",
        lambda file: file.head.startswith(b"\x89HDF"),
        hint="pass DeepLabCut's CSV of the same name, or SLEAP's .slp",
    ),
    AnnotationFormat("a table that DeepLabCut did not write", _is_table),
)
_JSON_FORMATS = (
    OPENPOSE,
    AnnotationFormat("COCO JSON", _match_keys("images"), coco.load_coco),
    AnnotationFormat(
        "MPII's JSON",
        lambda file: "image" in file.json_keys and {"center", "joints"} & file.json_keys,
        mpii.load_mpii,
    ),
    AnnotationFormat("LabelMe's JSON", _match_keys("shapes")),
    AnnotationFormat(
        "a list of COCO results",
        _match_keys("image_id"),
        hint="pass the COCO annotations that it was made for, and a detector's results as boxes=",
    ),
    AnnotationFormat("Label Studio's own JSON", _is_label_studio),
    AnnotationFormat("OpenPose's output for one image", _match_keys("people")),
)
