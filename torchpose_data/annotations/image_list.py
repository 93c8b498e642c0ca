"""The images that `val_images` names."""

import re
import unicodedata
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..core.errors import ConfigError, DataError
from ..images.arrays import ArrayFrame
from ..storage.text.text_file import read_text
from .model import Annotations


def find_listed_images(
    parts: Sequence[Annotations], val_images: str | Sequence[str] | Path
) -> np.ndarray:
    """The mask of the images in a list of names, or in a file of one per line.

    A name is that of the annotation file, or else the last components of that name or of the path.
    """
    locations = _read_names(val_images)
    exact: dict[str, dict[Hashable, str]] = {name: {} for name in locations}
    partial: dict[str, dict[Hashable, str]] = {name: {} for name in locations}
    names = [name for part in parts for name in part.image_table.names]
    images = [image for part in parts for image in part.images]
    # Two sources may list one file or frame, but arrays and bytes with equal names are distinct.
    keys = [image if isinstance(image, str | ArrayFrame) else str(image) for image in images]
    for name, path, key in zip(map(_normalize, names), map(str, images), keys, strict=True):
        if name in exact:
            exact[name][key] = path
        for suffix in (*_iterate_suffixes(name), *_iterate_suffixes(_normalize(path))):
            if suffix in partial:
                partial[suffix][key] = path
    selected: set[Hashable] = set()
    for name, location in locations.items():
        matches = exact[name] or partial[name]
        if not matches:
            count = sum(not paths for paths in partial.values())
            raise DataError(
                f"{location}: {parts[0].source} has no labelled image {name!r:.200} ({count:,} of "
                f"{len(locations):,} names are unknown); remove it, or name it as in "
                f"{names[0]!r}"
            )
        if len(matches) > 1:
            first, second, *_ = matches.values()
            raise DataError(
                f"{location}: {name!r:.200} matches {len(matches):,} images, such as {first} and "
                f"{second}; include more of its path"
            )
        selected.update(matches)
    mask = np.array([key in selected for key in keys])
    if mask.all():
        raise DataError(
            f"val_images: names all {len(mask):,} images of {parts[0].source}, so none is left for "
            "training; list only the validation images"
        )
    return mask


def _read_names(val_images: str | Sequence[str] | Path) -> dict[str, str]:
    """Each normalized name, with its location for error messages."""
    if not isinstance(val_images, str | Path):
        return {_normalize(name): f"val_images[{index}]" for index, name in enumerate(val_images)}
    try:
        lines = read_text(val_images, "text").split("\n")
    except DataError as error:
        raise ConfigError(f"val_images: {error}; pass a file of names, or a list of them") from None
    names = {
        _normalize(line.strip()): f"val_images: {val_images}, line {number}"
        for number, line in enumerate(lines, 1)
        if line.strip()
    }
    if not names:
        raise DataError(f"val_images: {val_images} is empty; write one image name on each line")
    return names


def _normalize(name: str) -> str:
    """A frame's description, `video.mp4, frame 12`, becomes its name, `video.mp4/12`.

    An array or encoded image, `images[3]`, becomes its index or id.
    """
    name = re.sub(r"^images\[(.*)\]$", r"\1", name)
    name = name.replace("\\", "/").replace(", frame ", "/").removeprefix("./")
    return unicodedata.normalize("NFC", name)


def _iterate_suffixes(path: str) -> Iterator[str]:
    components = path.split("/")
    return ("/".join(components[start:]) for start in range(len(components)))
