"""The images of a set of annotations, and the search for their directory."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import PurePath, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core.error_collection import report_error
from ..core.errors import DataError
from ..core.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from ..core.packed_strings import PackedStrings, pack_ids
from ..images.files import read_image_size
from ..images.reader import ImageRef
from ..storage.archives import enter_top_directory
from ..storage.files import (
    AnyPath,
    is_directory,
    is_file,
    join_location,
    map_locations,
    to_absolute,
    to_location,
)
from ..storage.location import PackedLocations
from .files import compute_content_keys

Rename = Callable[[str], str]

_PROBE_COUNT = 16
_ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_FRAME_NUMBER = re.compile(r"(?:img|(?:.*\D)?(?=\d+\D*$))(\d{1,18})")


class ImageTable:
    """The location, name, id and size of each image.

    Args:
        references: storage locations, or frames that have a `size`.
        names: as in the annotation file. They determine the split by `val_fraction`.
        ids: by default, the indices.
        sizes: the annotated (height, width). If one is None or 0, the image's header is read.
    """

    def __init__(
        self,
        references: Sequence[Any],
        names: Iterable[str],
        ids: Sequence[int | str] | None = None,
        sizes: ArrayLike | None = None,
        exif: bool = True,
    ) -> None:
        self.references: Sequence[ImageRef] = tuple(references)
        if all(isinstance(reference, str) for reference in references):
            self.references = PackedLocations(references)
        self.names = PackedStrings(names)
        ids = range(len(references)) if ids is None else ids
        self._ids = pack_ids(ids)
        self._is_text_id = bytes(not isinstance(value, int | np.integer) for value in ids)
        if sizes is None:
            sizes = [(0, 0) if isinstance(image, str) else image.size for image in references]
        sizes = np.nan_to_num(np.array(sizes, np.float64).reshape(-1, 2))
        unknown = np.flatnonzero((sizes == 0).any(1)).tolist()
        measured = map_locations(lambda i: _try_size(references[i], exif), unknown, self.references)
        for index, size in zip(unknown, measured, strict=True):
            if isinstance(size, DataError):
                report_error(str(size))
            sizes[index] = 1 if isinstance(size, DataError) else size
        is_invalid = ((sizes < 1) | (sizes > MAX_IMAGE_SIDE) | (sizes % 1 != 0)).any(1)
        is_invalid |= sizes.clip(0, MAX_IMAGE_SIDE).prod(1) > MAX_IMAGE_PIXELS
        for index in np.flatnonzero(is_invalid).tolist():
            report_error(
                f"{references[index]}: is annotated as {sizes[index, 1]:g} x {sizes[index, 0]:g}; "
                f"width and height must be integers from 1 to {MAX_IMAGE_SIDE}, with at most "
                f"{MAX_IMAGE_PIXELS} pixels in total"
            )
            sizes[index] = 1
        self.sizes = sizes.astype(np.int64)

    def get_id(self, index: int) -> int | str:
        return str(self._ids[index]) if self._is_text_id[index] else int(self._ids[index])


def _try_size(location: Any, exif: bool) -> tuple[int, int] | DataError:
    try:
        return read_image_size(location, exif=exif)
    except DataError as error:
        return error


def format_video_frame(video: object, image_name: str) -> str:
    """An entry of `Annotations.video_frames`, with the frame number in `image_name`."""
    match = _FRAME_NUMBER.match(PurePosixPath(image_name).stem)
    return f"{video}/{match[1] if match else ''}"


def find_images(
    directories: Sequence[AnyPath],
    names: Sequence[str],
    renames: Sequence[Rename] = (),
    is_explicit: bool = False,
) -> tuple[list[str], list[str]]:
    """The paths and names of the images, in the directory where a sample of them exists.

    Splits often reuse names such as `0.jpg`, so the directories in a name are never dropped, and
    two matching directories are an error. Missing images get paths in the first directory.

    Args:
        renames: alternative names that the format uses for the same images.
        is_explicit: the user set the first directory, so it is used if it has the images.
    """
    names = [name.replace("\\", "/") for name in names]
    probes = names[:: len(names) // _PROBE_COUNT + 1]
    directories = list(dict.fromkeys([*directories, *map(enter_top_directory, directories)]))
    layouts: list[tuple[AnyPath, Rename]] = list(product(directories, [str, *renames]))
    matches = [_find_files(directories[0], probes)]
    if not all(matches[0]):
        layouts += _iterate_prefix_layouts(directories, probes[0], is_explicit)
    elif is_explicit:
        del layouts[1:]
    matches += [_find_files(root, map(rename, probes)) for root, rename in layouts[1:]]
    best = max(range(len(layouts)), key=lambda index: sum(map(bool, matches[index])))
    if not is_explicit:
        _validate_unambiguous(matches[best], matches)
    elif any(matches[0]) and not renames:
        best = 0
    if best and len(set(map(layouts[best][1], names))) < len(set(names)):
        best = 0  # two images must not resolve to one file
    directory = to_location(to_absolute(layouts[best][0]))
    names = list(map(layouts[best][1], names))
    return [join_location(directory, name) for name in names], names


def _find_files(directory: AnyPath, names: Iterable[str]) -> list[str | None]:
    paths = [join_location(directory, name) for name in names]
    return list(map_locations(lambda path: path if is_file(path) else None, paths, paths))


def _iterate_prefix_layouts(
    directories: Sequence[AnyPath], name: str, is_explicit: bool
) -> Iterator[tuple[AnyPath, Rename]]:
    """The layouts in which a directory replaces a prefix of the names."""

    def make_rename(prefix: str) -> Rename:
        return lambda name: name.removeprefix("./").removeprefix(prefix)

    if not _ABSOLUTE_PATH.match(name):
        parents = PurePosixPath(name).parent.parts
        for directory, count in product(directories, range(1, len(parents) + 1)):
            if PurePath(to_absolute(directory)).parts[-count:] == parents[:count]:
                yield directory, make_rename("/".join(parents[:count]) + "/")
    elif is_explicit and not is_directory(name.rpartition("/")[0]):
        # Only the user can map another machine's path, and not onto a different split.
        split = _SPLIT_NAME.findall(str(to_absolute(directories[0])).lower())[-1:]
        for end in reversed([slash.end() for slash in re.finditer("/", name)]):
            if _SPLIT_NAME.findall(name[:end].lower())[-1:] in ([], split):
                yield directories[0], make_rename(name[:end])


def _validate_unambiguous(best: list[str | None], matches: list[list[str | None]]) -> None:
    for paths in matches:
        for path, other in zip(best, paths, strict=True):
            if other and not (path and len({*compute_content_keys([path, other]).values()}) == 1):
                raise DataError(
                    f"both {path or next(filter(None, best))} and {other} match the image names "
                    "in the annotations; pass images= (--images) with the correct directory, or "
                    "include the directory in the names"
                )
