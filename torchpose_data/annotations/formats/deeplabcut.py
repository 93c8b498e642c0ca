"""DeepLabCut and Lightning Pose projects: CSVs with a row per image and columns per body part."""

import csv
import math
import posixpath
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import NamedTuple

import msgspec
import numpy as np

from ...core.error_collection import report_error
from ...core.errors import ConfigError, DataError
from ...storage.files import AnyPath, is_directory, path_exists, to_absolute, to_location
from ...storage.text.text_file import read_text
from ...storage.text.yaml_file import has_yaml_suffix, read_yaml
from ..files import list_directory
from ..identities import add_identities
from ..images import ImageTable, format_video_frame
from ..instances import ABSENT, HIDDEN, UNLABELLED, VISIBLE, get_labelled_mask
from ..joint_layout import JointLayout
from ..model import Annotations, assign_classes, build_annotations

# The first header row. The character after the word is the delimiter.
FIRST_ROW = re.compile(r'(?:^|(?<=[\r\ufeff])) *"?scorer"? *([,;\t])', re.MULTILINE | re.IGNORECASE)

_LABELED_DATA = "labeled-data"
_CSV_PATTERN = "CollectedData*.csv"
_UNIQUE_INDIVIDUAL = "single"  # holds the `uniquebodyparts`
_HEADER_NAMES = ("scorer", "individuals", "bodyparts", "coords")
_COORDS = ("x", "y", "visible")
_EMPTY_CELLS = ("", "nan", "na", "n/a", "#n/a", "null", "none")

_Name = str | int | float


class _Config(msgspec.Struct):
    scorer: object = None
    video_sets: object = None
    croppedtraining: object = None
    bodyparts: list[_Name] | str | None = None  # "MULTI!" if there are several animals
    multianimalbodyparts: list[_Name] | None = None
    uniquebodyparts: list[_Name] | None = None
    skeleton: list[list[_Name]] | None = None

    def get_parts(self) -> list[str]:
        parts = self.bodyparts if isinstance(self.bodyparts, list) else self.multianimalbodyparts
        return list(map(str, [*(parts or ()), *(self.uniquebodyparts or ())]))


class _Table(NamedTuple):
    path: AnyPath
    columns: list[tuple[str, str]]  # (P,) individual and body part; "" if there is one animal
    names: list[str]  # (R,) the image of each row, with forward slashes
    line_numbers: list[int]  # (R,)
    joints: np.ndarray  # (R, P, 3); all 0 if not labelled


class _Frame(NamedTuple):
    name: str
    location: str
    joints: np.ndarray  # (n, K, 3) of the individuals that have a label
    individuals: np.ndarray  # (n,) names


def is_project_directory(path: AnyPath) -> bool:
    """Whether this is a project, its `labeled-data`, or the directory of one video."""
    has_labeled_data = is_directory(path / _LABELED_DATA) or path.name == _LABELED_DATA
    return has_labeled_data or bool(list_directory(path, _CSV_PATTERN))


def load_deeplabcut(source: AnyPath, image_directory: AnyPath | None, exif: bool) -> Annotations:
    path = to_absolute(source)
    is_csv = not is_directory(path) and not has_yaml_suffix(path)
    directory = path if is_directory(path) else path.parent
    roots = (x.parent for x in (directory, directory.parent) if x.name == _LABELED_DATA)
    root = next(roots, directory)
    notes = []
    try:
        config = _load_config(path if has_yaml_suffix(path) else root / "config.yaml")
    except DataError as error:
        if not is_csv:
            raise
        config = _Config()
        notes.append(f"the CSV is read without its config.yaml: {error}")
    project_files, skipped = _list_project_files(root, config)
    if is_csv:
        files = [path]
        skipped = {}
    elif directory.parent.name == _LABELED_DATA:
        skipped = {file: reason for file, reason in skipped.items() if file.parent == directory}
        files = [file for file in project_files if file.parent == directory] or [*skipped]
    else:
        files = project_files
    unread = [f"{file}, since {reason}" for file, reason in skipped.items() if file not in files]
    if not files:
        raise DataError(
            f"{source}: has no {_LABELED_DATA}/<video>/CollectedData_<scorer>.csv and no "
            f"CollectedData.csv to read; label frames, or pass a CSV. Skipped: {unread or 'none'}"
        )
    tables = list(map(_load_table, files))
    table_parts = dict.fromkeys(part for table in tables for _, part in table.columns)
    parts = config.get_parts() or list(table_parts)
    limbs = []
    for limb in config.skeleton or ():
        ends = list(map(str, limb))
        if len(ends) == len(set(ends) & set(parts)) == 2:
            limbs.append((parts.index(ends[0]), parts.index(ends[1])))
        else:  # as in a new project's template
            notes.append(f"config.yaml's limb {ends} is not two of the body parts, and is skipped")
    layout = JointLayout(str(source), len(parts), tuple(parts), list(dict.fromkeys(limbs)))
    frames = _collect_frames(tables, parts, root, image_directory)
    individuals = {individual for table in tables for individual, _ in table.columns}
    annotations = _build_annotations(layout, frames, individuals, exif)
    notes += [f"{len(unread):,} label files are skipped"] if unread else []
    unlisted = (part for part in table_parts if part not in parts)
    unread += [f"the body part {part!r}, which config.yaml does not list" for part in unlisted]
    return replace(
        annotations,
        notes=(*notes, *annotations.notes),
        unread=(*unread, *annotations.unread),
        is_project=files == project_files,
    )


def _load_config(path: AnyPath) -> _Config:
    try:
        return msgspec.convert(read_yaml(path) if path_exists(path) else {}, _Config)
    except msgspec.ValidationError as error:
        raise DataError(f"{path}: is not DeepLabCut's config.yaml: {error}") from None
    except (DataError, ConfigError) as error:
        raise DataError(
            f"{error}. If DeepLabCut wrapped a path in `video_sets` at a space, join it into one "
            "line that ends with the colon; or pass a CollectedData CSV as the source"
        ) from None


def _list_project_files(root: AnyPath, config: _Config) -> tuple[list[AnyPath], dict[AnyPath, str]]:
    """The label files that the project's own tool reads, and why it skips each other one."""
    root_files = list_directory(root, _CSV_PATTERN)
    all_files = list_directory(root / _LABELED_DATA, "[!.]*/CollectedData*")
    all_files = [file for file in all_files if file.suffix in (".csv", ".h5")]
    default = root / "CollectedData.csv"
    if default in root_files and not (all_files and config.get_parts()):  # Lightning Pose
        others = (file for file in root_files if file != default)
        return [default], dict.fromkeys(others, f"the project's labels are {default.name}")
    if not all_files and len(root_files) == 1:
        return root_files, {}
    keys = config.video_sets if isinstance(config.video_sets, dict) else ()
    videos = {PureWindowsPath(str(key)).stem for key in keys}
    directories = {file.parent.name for file in all_files}
    if config.croppedtraining:
        videos = {f"{x}_cropped" if f"{x}_cropped" in directories else x for x in videos}
    if not any(is_directory(root / _LABELED_DATA / name) for name in videos):
        videos = directories
    skipped = dict.fromkeys(root_files, "it is read only when it is given as the source")
    for file in all_files:
        if file.suffix == ".h5" and file.with_suffix(".csv") in all_files:
            continue
        if file.parent.name not in videos:
            skipped[file] = "config.yaml's `video_sets` does not list its directory"
        elif config.scorer is not None and file.stem != f"CollectedData_{config.scorer}":
            skipped[file] = f"config.yaml's scorer is {config.scorer}"
        else:
            root_files.append(file)
    return [file for file in root_files if file not in skipped], skipped


def _load_table(path: AnyPath) -> _Table:
    if path.suffix == ".h5":
        raise DataError(
            f"{path.parent}: has its labels only as .h5, which is not read; write the CSV beside "
            "it with pandas.read_hdf(...).to_csv(...)"
        )
    text = read_text(path, "CSV")
    if not (start := FIRST_ROW.search(text)):
        raise DataError(f"{path}: has no `scorer` row, with which DeepLabCut's labels begin")
    offset = text.count("\n", 0, start.start())
    lines = text[start.start() :].split("\n")
    reader = csv.reader(lines, delimiter=start[1], skipinitialspace=True)
    try:
        rows = [(offset + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {offset + reader.line_num}: {error}") from None
    rows = [row for row in rows if any(row[1])]
    headers = {}
    while rows and rows[0][1][0].lower() in _HEADER_NAMES:
        cells = rows.pop(0)[1]
        headers[cells[0].lower()] = cells
    columns = _parse_header(path, headers)
    named = {i for cells in headers.values() for i, cell in enumerate(cells) if i and cell}
    first = min(min(indices.values()) for indices in columns.values())
    path_columns = [index for index in range(first) if index not in named]
    names, line_numbers, joints = [], [], []
    for line_number, cells in rows:
        values = defaultdict(str, enumerate(cells))
        try:
            # Text in a column without a header is a note. A number means that the row is shifted.
            unnamed = {*range(first, len(cells))} - named
            if any(re.fullmatch(r"[-\d.,]+", cells[index]) for index in unnamed):
                raise DataError("has a number in a column without a header; check its delimiters")
            if not values[path_columns[-1]]:
                raise DataError("names no image; start the row with its path")
            joints.append([_parse_joint(values, indices, start[1]) for indices in columns.values()])
        except DataError as error:
            report_error(f"{path}, line {line_number}: {error}")
            continue
        name = "/".join(filter(None, map(values.get, path_columns))).replace("\\", "/")
        names.append(name[max(name.rfind(f"{_LABELED_DATA}/"), 0) :])  # without a stale prefix
        line_numbers.append(line_number)
    return _Table(path, [*columns], names, line_numbers, np.reshape(joints, (-1, len(columns), 3)))


def _parse_header(
    path: AnyPath, headers: dict[str, list[str]]
) -> dict[tuple[str, str], dict[str, int]]:
    """For each individual and body part, the column indices of its `_COORDS`."""
    coords = [cell.lower() for cell in headers.get("coords", [])]
    if "likelihood" in coords and not path.name.startswith("CollectedData"):
        raise DataError(
            f"{path}: holds DeepLabCut's predictions, not labels; pass the project's directory or "
            "a labeled-data/<video>/CollectedData_<scorer>.csv"
        )
    if "x" not in coords or "bodyparts" not in headers:
        raise DataError(f"{path}: needs a `bodyparts` row, then a `coords` row of x and y")
    padding = [""] * len(coords)
    rows = headers.get("individuals", []) + padding, headers["bodyparts"] + padding, coords
    columns = defaultdict(list)
    for index, (individual, part, coord) in enumerate(zip(*rows, strict=False)):
        if coord in _COORDS:
            columns[individual, part].append((coord, index))
    for (_, part), pairs in columns.items():
        if not part or sorted(coord for coord, _ in pairs) not in (["x", "y"], sorted(_COORDS)):
            raise DataError(
                f"{path}, column {pairs[0][1] + 1}: the body part {part!r} needs its name above "
                "one x column and one y column; correct the header rows"
            )
    return {key: dict(pairs) for key, pairs in columns.items()}


def _parse_joint(
    cells: dict[int, str], indices: dict[str, int], delimiter: str
) -> tuple[float, ...]:
    x, y, flag = (_parse_number(cells[indices.get(coord, -1)], delimiter) for coord in _COORDS)
    flag = VISIBLE if math.isnan(flag) else flag
    if flag not in (UNLABELLED, HIDDEN, VISIBLE):
        raise DataError(f"`visible` must be 0, 1 or 2; got {flag:g}")
    return (0, 0, UNLABELLED) if math.isnan(x) or math.isnan(y) or not flag else (x, y, flag)


def _parse_number(cell: str, delimiter: str) -> float:
    if cell.lower() in _EMPTY_CELLS:
        return math.nan
    try:
        return float(cell.replace(",", ".") if delimiter == ";" else cell)
    except ValueError:
        raise DataError(
            f"{cell!r:.80} is not a number; write pixels with a decimal point, or an empty cell"
        ) from None


def _collect_frames(
    tables: list[_Table], parts: list[str], root: AnyPath, image_directory: AnyPath | None
) -> dict[str, _Frame]:
    """The labels of all tables, by image path."""
    frames: dict[str, _Frame] = {}
    for table in tables:
        individuals = list(dict.fromkeys(individual for individual, _ in table.columns))
        joints = np.zeros((len(table.names), len(individuals), len(parts), 3))
        joints[:, :, ~np.isin(parts, [part for _, part in table.columns]), 2] = ABSENT
        for column, (individual, part) in enumerate(table.columns):
            if part in parts:
                instance = individuals.index(individual)
                joints[:, instance, parts.index(part)] = table.joints[:, column]
        paths = _resolve_image_paths(table, root, image_directory)
        rows = zip(table.names, paths, table.line_numbers, joints, strict=True)
        for name, path, line, row in rows:
            mask = get_labelled_mask(row).any(1)
            location = f"{table.path}, line {line}"
            frame = _Frame(name, location, row[mask], np.array(individuals)[mask])
            first = frames.setdefault(path, frame)
            if not np.array_equal(first.joints[..., :2], frame.joints[..., :2]):
                report_error(f"{location}: {name} has other labels in {first.location}; remove one")
    return frames


def _resolve_image_paths(
    table: _Table, root: AnyPath, image_directory: AnyPath | None
) -> list[str]:
    """In the stated directory if it exists; otherwise beside the CSV, in a renamed directory."""
    default = image_directory or table.path.parent
    directories = dict.fromkeys(map(posixpath.dirname, table.names), default)
    for stated in filter(None, directories):
        options = [
            (image_directory or root) / stated,
            default / stated.removeprefix(f"{_LABELED_DATA}/"),
        ]
        options += [default] if len(directories) == 1 else []
        directories[stated] = next(filter(is_directory, options), options[0])
    pairs = map(posixpath.split, table.names)
    return [to_location(to_absolute(directories[stated] / name)) for stated, name in pairs]


def _build_annotations(
    layout: JointLayout, all_frames: dict[str, _Frame], declared_names: set[str], exif: bool
) -> Annotations:
    labelled = {path: frame for path, frame in all_frames.items() if len(frame.joints)}
    sizes = dict(zip(labelled, ImageTable([*labelled], labelled, exif=exif).sizes, strict=True))
    frames = {}
    outside_count = 0
    for path, (name, location, joints, individuals) in labelled.items():
        points = joints[..., :2]  # DeepLabCut requires 0 < x < width and 0 < y < height
        is_outside = (((points <= 0) | (points >= sizes[path][::-1])) & np.isfinite(points)).any(2)
        is_outside &= get_labelled_mask(joints)
        outside_count += int(is_outside.sum())
        joints[is_outside] = 0
        if (mask := get_labelled_mask(joints).any(1)).any():
            frames[path] = _Frame(name, location, joints[mask], individuals[mask])
    if not frames:
        parts = ", ".join(layout.get_names())
        raise DataError(f"{layout.source}: no row has a label inside its image for any of {parts}")
    names, _, points, individuals = zip(*frames.values(), strict=True)
    image_table = ImageTable([*frames], names, sizes=[sizes[path] for path in frames])
    annotations = build_annotations(layout, image_table, points, class_name="animal")
    identities = np.concatenate(individuals)
    annotations = add_identities(annotations, identities.tolist(), declared_names)
    if len(set(classes := identities == _UNIQUE_INDIVIDUAL)) > 1:
        annotations = assign_classes(annotations, classes, ("animal", "uniquebodyparts"))
    counts = {
        "rows have no label, so their images are skipped": len(all_frames) - len(frames),
        "points are outside their image, so they are not labelled": outside_count,
    }
    notes = tuple(f"{count:,} {text}" for text, count in counts.items() if count)
    matches = (re.fullmatch(rf"{_LABELED_DATA}/(.+?)(?:_cropped)?/[^/]+", name) for name in names)
    video_frames = [format_video_frame(match[1], match[0]) if match else "" for match in matches]
    return replace(annotations, notes=notes, video_frames=np.array(video_frames))
