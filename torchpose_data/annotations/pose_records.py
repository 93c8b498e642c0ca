"""One record for each main person, as OpenPose's scripts select them for the LMDB."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..caffe.formats.cpm_record import Metadata
from ..core.errors import ConfigError, DataError
from ..skeleton.model import Skeleton
from ..skeleton.presets import is_openpose_skeleton
from .instances import ABSENT, get_image_indices, get_labelled_mask
from .model import Annotations, OpenPoseRecords

UNIT_HEIGHT = 368  # of a person of scale 1
_CAFFE_FLAGS = np.array([3, 2, 0, 1], np.float32)  # for v = -1, 0, 1 and 2


class MainPersonThresholds(NamedTuple):
    """The thresholds for a main person. The defaults accept anyone with a labelled joint."""

    min_joints: float = 1
    min_area: float = 0
    min_separation: float = 0  # from an earlier main person, in that one's longer box sides


OPENPOSE_RULE = MainPersonThresholds(5, 1024, 0.3)


class PoseRecords:
    """The records that an LMDB of these annotations would hold, in the file's order.

    A threshold that is not set is OpenPose's for its two skeletons, and otherwise the
    default. OpenPose JSON lists its records itself. If `required`, having none is an error.

    Attributes:
        images: (R,) the image index of each record.
        is_validation: (R,) bool.
        dropped: how many instances each threshold excluded as a main person.
    """

    def __init__(
        self, annotations: Annotations, skeleton: Skeleton, *, required: bool = True, **rule: Any
    ) -> None:
        overrides = {key: value for key, value in rule.items() if value is not None}
        for key, value in overrides.items():
            if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
                raise ConfigError(f"{key}: must be a finite number >= 0; got {value!r}")
        self.annotations = annotations
        self.dropped = dict.fromkeys(("unlabelled", *MainPersonThresholds._fields), 0)
        self.images = np.zeros(0, np.int64)
        self.is_validation = np.zeros(0, bool)
        boxes = annotations.boxes
        self._people = np.flatnonzero(get_labelled_mask(annotations.joints).any(1))
        self._people_starts = np.searchsorted(self._people, annotations.starts)
        self._annolist_indices = np.cumsum(np.diff(annotations.starts) > 0)
        self._joints = take_caffe_joints(annotations.joints, np.arange(len(boxes)))
        self._centres = (boxes[:, :2] + boxes[:, 2:] / 2).astype(np.float32)
        self._scales = (boxes[:, 3] / UNIT_HEIGHT).astype(np.float32)
        # The first record of each image of OpenPose JSON. A merge may have other images too.
        self._first_records = np.full(len(annotations), -1)
        if chosen := annotations.chosen:
            self.images = chosen.images
            self.is_validation = chosen.is_validation
            images, first_records = np.unique(chosen.images, return_index=True)
            self._first_records[images] = first_records
            self._centres[chosen.members] = chosen.centres
            self._scales[chosen.members] = chosen.scales
        self._chosen_count = len(self.images)
        if not chosen or (self._first_records < 0).any():
            self._select_main_people(skeleton, overrides, required)
        elif overrides:
            raise ConfigError(
                f"{', '.join(overrides)}: {annotations.source} is OpenPose JSON, whose main people "
                "are chosen already; remove the setting, or use the original COCO file"
            )

    def __len__(self) -> int:
        return len(self.images)

    def is_chosen(self, image: int) -> bool:
        """Whether the file itself lists the records of this image, with centres and scales."""
        return self._first_records.item(image) >= 0

    def metadata(self, index: int) -> Metadata:
        """A record, in new arrays: its main person, then every other labelled person."""
        return self.with_rows(index)[0]

    def with_rows(self, index: int) -> tuple[Metadata, np.ndarray]:
        """`metadata(index)`, and its people's rows in the annotations."""
        if index < self._chosen_count and (chosen := self.annotations.chosen):
            return self._get_chosen_record(chosen, index)
        image = self.images.item(index)
        offset = self._main_offsets.item(index - self._chosen_count)
        rows = self._get_people(image).copy()
        main = rows.item(offset)
        if offset:
            rows[1 : offset + 1] = rows[:offset]
            rows[0] = main
        person = main - self.annotations.starts.item(image) + 1
        return self._build_metadata(image, rows, person, index, len(self.images)), rows

    def image_with_rows(self, image: int) -> tuple[Metadata, np.ndarray]:
        """All labelled people of an image, which may be none, and their rows."""
        rows = self._get_people(image)
        people = self._build_metadata(image, rows, 1, image, len(self.annotations))
        if not self.is_chosen(image):
            return people, rows
        arrays: Any = {key: getattr(people, key) for key in ("joints", "centres", "scales")}
        return self.metadata(self._first_records.item(image))._replace(**arrays), rows

    def _select_main_people(self, skeleton: Skeleton, overrides: Any, required: bool) -> None:
        annotations = self.annotations
        is_openpose = is_openpose_skeleton(skeleton)
        rule = (OPENPOSE_RULE if is_openpose else MainPersonThresholds())._replace(**overrides)
        flags = annotations.joints[..., 2]
        if is_openpose and len(skeleton.stored) == flags.shape[1]:
            flags = flags[:, np.unique(skeleton.indices.sources)]  # 17 of WholeBody's 133
        joint_counts = (flags > 0).sum(1)
        if "min_joints" not in overrides and annotations.parts is not None:
            # A source that lacks some of the skeleton's joints is exempt from the default.
            joint_counts[(flags == ABSENT).any(1) & (joint_counts > 0)] = int(rule.min_joints)
        images = get_image_indices(annotations.starts)
        stages = [rows := np.flatnonzero(self._first_records[images] < 0)]
        stages.append(rows := rows[joint_counts[rows] > 0])
        stages.append(rows := rows[joint_counts[rows] >= rule.min_joints])
        stages.append(rows := rows[annotations.areas[rows] >= rule.min_area])
        rows = rows[_select_separated(annotations.boxes[rows], images[rows], rule.min_separation)]
        dropped_counts = -np.diff([*map(len, stages), len(rows)])
        self.dropped = dict(zip(self.dropped, dropped_counts.tolist(), strict=True))
        self.images = np.concatenate([self.images, images[rows]])
        self.is_validation = np.pad(self.is_validation, (0, len(rows)))
        self._main_offsets = np.searchsorted(self._people, rows) - self._people_starts[images[rows]]
        if len(self.images) or not required or not len(annotations):
            return
        if not len(images):
            raise DataError(f"{annotations.source}: has no annotations; export it with them")
        counts = [
            f"{key}={getattr(rule, key):g} dropped {self.dropped[key]}"
            for key in MainPersonThresholds._fields
        ]
        hint = "lower the threshold" if len(self._people) else "export it with its keypoints"
        raise DataError(
            f"{annotations.source}: gives no samples. Of its {len(images)} instances, "
            f"{self.dropped['unlabelled']} have no labelled joint, {', '.join(counts)}; {hint}"
        )

    def _get_people(self, image: int) -> np.ndarray:
        return self._people[self._people_starts.item(image) : self._people_starts.item(image + 1)]

    def _build_metadata(
        self, image: int, rows: np.ndarray, person: int, number: int, total: int
    ) -> Metadata:
        height, width = self.annotations.image_table.sizes[image].tolist()
        arrays = self._joints.take(rows, 0), self._centres.take(rows, 0), self._scales.take(rows)
        counters = person, self._annolist_indices.item(image), number, total
        return Metadata("COCO", height, width, *arrays, False, *counters)

    def _get_chosen_record(
        self, chosen: OpenPoseRecords, index: int
    ) -> tuple[Metadata, np.ndarray]:
        height, width = self.annotations.image_table.sizes[chosen.images.item(index)].tolist()
        people = slice(chosen.starts.item(index), chosen.starts.item(index + 1))
        return Metadata(
            chosen.datasets[index],
            height,
            width,
            self._joints.take(chosen.members[people], 0),
            chosen.centres[people].copy(),
            chosen.scales[people].copy(),
            chosen.is_validation.item(index),
            chosen.people_index.item(index),
            chosen.annolist_index.item(index),
            number=index if chosen.numbers is None else chosen.numbers.item(index),
            total=len(self.images) if chosen.totals is None else chosen.totals.item(index),
        ), chosen.members[people]


def take_caffe_joints(joints: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`joints[rows]` with the flags of an LMDB record instead of COCO's v."""
    taken = joints.take(rows, 0)
    taken[..., 2] = _CAFFE_FLAGS[taken[..., 2].astype(np.int8) - ABSENT]
    return taken


def _select_separated(boxes: np.ndarray, images: np.ndarray, min_separation: float) -> np.ndarray:
    """Which boxes are far enough from every earlier selected box of their image."""
    is_selected = np.full(len(boxes), not min_separation)
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    radii = min_separation * boxes[:, 2:].max(1)
    pending = np.flatnonzero(~is_selected)
    while len(pending):  # each round selects the first of every image, and drops those near it
        is_first = np.diff(images[pending], prepend=-1) > 0
        firsts = pending[is_first][np.cumsum(is_first) - 1]
        is_selected[firsts] = True
        distances = np.hypot(*(centres[pending] - centres[firsts]).T)
        pending = pending[~is_first & (distances >= radii[firsts])]
    return is_selected
