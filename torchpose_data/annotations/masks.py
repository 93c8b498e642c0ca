"""The regions that the loss ignores: drawn from segmentations, or read from OpenPose's files."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple, Protocol

import numpy as np

from ..core.error_collection import report_error
from ..core.errors import DataError
from ..core.packed_strings import PackedStrings
from ..images.files import read_mask
from ..storage.files import AnyPath, get_version, join_location, to_absolute, to_location
from .instances import Locator, get_image_indices, get_labelled_mask
from .segmentation import Segmentation, box_to_polygons, draw_segmentation, parse_segmentation


class Masks(Protocol):
    """The masks of each image. See `Annotations.miss_mask`, `all_mask` and `mask_identity`."""

    def get_miss_mask(self, index: int) -> np.ndarray | None: ...
    def get_person_mask(self, index: int) -> np.ndarray | None: ...
    def get_identity(self, index: int) -> bytes: ...


class LazySegmentations(NamedTuple):
    """Segmentations that stay JSON text until they are needed."""

    texts: PackedStrings
    locate: Locator
    kind: str = "segmentation"

    def parse(self, row: int, height: int, width: int) -> Segmentation:
        try:
            return parse_segmentation(self.texts[row], height, width)
        except DataError as error:
            report_error(f"{self.locate(row)}: the {self.kind} {error}; correct or remove it")
            return []


class SegmentationMasks:
    """Masks from each person's segmentation, or from their box if they have none.

    Args:
        is_person: which instances belong to a class with keypoints. No others are drawn.
        ignore_regions: for each image, a region that is ignored regardless of its instances.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        starts: np.ndarray,
        boxes: np.ndarray,
        joints: np.ndarray,
        crowd: np.ndarray,
        is_person: np.ndarray,
        segmentations: LazySegmentations | None = None,
        ignore_regions: LazySegmentations | None = None,
    ) -> None:
        self._sizes = sizes
        self._starts = starts
        self._boxes = boxes
        self._segmentations = segmentations
        self._ignore_regions = ignore_regions
        self._is_person = is_person
        self._identities: dict[int, bytes] = {}
        self._is_crowd = crowd & is_person
        self._is_unlabelled = is_person & ~crowd & ~get_labelled_mask(joints).any(1)
        images = get_image_indices(starts)
        crowd_counts = np.cumsum(np.append(0, self._is_crowd))
        precedes_crowd = crowd_counts[starts[1:]][images] > crowd_counts[:-1]
        self._is_drawn = self._is_unlabelled | (is_person & precedes_crowd)
        self._has_mask = np.bincount(images[self._is_drawn], minlength=len(sizes)) > 0
        # Parsing now raises for an invalid segmentation, rather than in the middle of training.
        if segmentations:
            for row in np.flatnonzero(self._is_drawn).tolist():
                segmentations.parse(row, *sizes[images[row]].tolist())
        if ignore_regions:
            self._has_mask |= ignore_regions.texts.sizes > 0
            for index in np.flatnonzero(self._has_mask).tolist():
                ignore_regions.parse(index, *sizes[index].tolist())

    def get_miss_mask(self, index: int) -> np.ndarray | None:
        if not self._has_mask[index]:
            return None
        mask = np.full(self._sizes[index], 255, np.uint8, "F")
        rows = self._get_rows(index, self._is_drawn)
        # In reverse, so that only the people who precede a crowd are subtracted from it.
        for row in reversed(rows):
            if not self._is_unlabelled[row]:
                self._draw(mask, row, 0 if self._is_crowd[row] else 255)
        for row in rows:
            if self._is_unlabelled[row]:
                self._draw(mask, row, 0)
        if self._ignore_regions:
            draw_segmentation(mask, self._ignore_regions.parse(index, *mask.shape), 0)
        return mask

    def get_person_mask(self, index: int) -> np.ndarray:
        mask = np.zeros(self._sizes[index], np.uint8, "F")
        for row in self._get_rows(index, self._is_person):
            self._draw(mask, row, 255)
        return mask

    def get_identity(self, index: int) -> bytes:
        if not self._has_mask[index]:
            return b""
        if index not in self._identities:
            self._identities[index] = self._hash_inputs(index)
        return self._identities[index]

    def _hash_inputs(self, index: int) -> bytes:
        rows = self._get_rows(index, self._is_drawn)
        texts = [self._segmentations.texts[row] for row in rows] if self._segmentations else []
        texts += [self._ignore_regions.texts[index]] if self._ignore_regions else []
        flags = self._is_crowd[rows], self._is_unlabelled[rows]
        arrays = self._sizes[index], self._boxes[rows], *flags
        content = b"".join(array.tobytes() for array in arrays) + "\0".join(texts).encode()
        return blake2b(content, digest_size=16).digest()

    def _get_rows(self, index: int, is_selected: np.ndarray) -> list[int]:
        rows = range(self._starts[index], self._starts[index + 1])
        return [row for row in rows if is_selected[row]]

    def _draw(self, mask: np.ndarray, row: int, value: int) -> None:
        shape = self._segmentations.parse(row, *mask.shape) if self._segmentations else []
        shape = shape if len(shape) else box_to_polygons(*self._boxes[row].tolist())
        draw_segmentation(mask, shape, value)


class FileMasks:
    """Masks in image files. An empty name means that the image has no such mask."""

    def __init__(
        self,
        directory: AnyPath,
        miss_names: Sequence[str],
        all_names: Sequence[str],
        sizes: np.ndarray,
    ) -> None:
        self._directory = to_location(to_absolute(directory))
        self._miss_names = PackedStrings(miss_names)
        self._all_names = PackedStrings(all_names)
        self._sizes = sizes

    def get_miss_mask(self, index: int) -> np.ndarray | None:
        mask = self._read(self._miss_names[index], index)
        return None if mask is None or mask.min() == 255 else mask

    def get_person_mask(self, index: int) -> np.ndarray | None:
        return self._read(self._all_names[index], index)

    def get_identity(self, index: int) -> bytes:
        if not (name := self._miss_names[index]):
            return b""
        if identity := get_version(path := join_location(self._directory, name)):
            return identity
        raise DataError(f"{path}: this mask cannot be read; check masks=")

    def _read(self, name: str, index: int) -> np.ndarray | None:
        if not name:
            return None
        mask = read_mask(path := join_location(self._directory, name))
        height, width = self._sizes[index]
        if mask.shape != (height, width):
            raise DataError(
                f"{path}: is {mask.shape[1]} x {mask.shape[0]}, but its image is annotated as "
                f"{width} x {height}; regenerate the masks from these images"
            )
        return mask
