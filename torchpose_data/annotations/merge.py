"""Annotations derived from others: a subset of one source, or several sources as one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.errors import ConfigError, suggest_name
from ..core.offsets import compute_offsets
from ..core.packed_strings import PackedStrings, pack_ids
from ..skeleton.model import Skeleton
from .images import ImageTable
from .instances import ABSENT, get_image_indices
from .joint_layout import JointLayout, find_absent_joints, make_joint_names, merge_layouts
from .model import Annotations, OpenPoseRecords

# The array fields, each with the fill value for a source that lacks it.
_IMAGE_FIELDS = {"parts": 0, "crowd_indices": np.nan, "video_frames": ""}
_INSTANCE_FIELDS: dict[str, Any] = dict.fromkeys(
    ("boxes", "areas", "classes", "crowd", "joints"), 0.0
)
_INSTANCE_FIELDS |= {"head_sizes": np.nan, "derived_boxes": False, "is_ignored": False}
_INSTANCE_FIELDS |= {"identities": ""}
_RECORD_FIELDS = ("is_validation", "people_index", "annolist_index")


class _MaskSelection:
    """The masks of other annotations: image i is `indices[i]` of `parts[part_indices[i]]`."""

    def __init__(
        self, parts: Sequence[Annotations], part_indices: np.ndarray, indices: np.ndarray
    ) -> None:
        self._masks = [part.masks for part in parts]
        self._part_indices = part_indices
        self._indices = indices

    def get_miss_mask(self, index: int) -> np.ndarray | None:
        return self._masks[self._part_indices[index]].get_miss_mask(self._indices.item(index))

    def get_person_mask(self, index: int) -> np.ndarray | None:
        return self._masks[self._part_indices[index]].get_person_mask(self._indices.item(index))

    def get_identity(self, index: int) -> bytes:
        return self._masks[self._part_indices[index]].get_identity(self._indices.item(index))


def select_subset(
    annotations: Annotations, image_mask: np.ndarray, record_mask: np.ndarray
) -> Annotations:
    """The images in `image_mask` and, of OpenPose JSON, the records in `record_mask`."""
    if image_mask.all() and record_mask.all():
        return annotations
    instance_mask = image_mask[get_image_indices(annotations.starts)]
    fields: dict[str, Any] = {
        key: values[mask]
        for keys, mask in ((_IMAGE_FIELDS, image_mask), (_INSTANCE_FIELDS, instance_mask))
        for key in keys
        if (values := getattr(annotations, key)) is not None
    }
    if records := annotations.chosen:
        fields["chosen"] = _select_records(records, record_mask, image_mask, instance_mask)
    instance_ids = map(annotations.instance_id, np.flatnonzero(instance_mask).tolist())
    fields |= _gather_images([annotations], [np.flatnonzero(image_mask)])
    return replace(annotations, instance_ids=pack_ids(list(instance_ids)), **fields)


def merge_annotations(parts: Sequence[Annotations], skeleton: Skeleton | None) -> Annotations:
    """The concatenated sources, with joints and classes matched by name."""
    if len(parts) == 1:
        return parts[0]
    parts = unify_joints(_unify_classes(parts), skeleton)
    image_counts = list(map(len, parts))
    instance_counts = [len(part.boxes) for part in parts]
    fields = _gather_images(parts, list(map(np.arange, image_counts)))
    for keys, counts in ((_IMAGE_FIELDS, image_counts), (_INSTANCE_FIELDS, instance_counts)):
        for key, fill in keys.items():
            arrays = [getattr(part, key) for part in parts]
            if any(array is not None for array in arrays):
                pairs = zip(arrays, counts, strict=True)
                filled = [np.full(count, fill) if x is None else x for x, count in pairs]
                fields[key] = np.concatenate(filled)
    fields["parts"] = np.repeat(np.arange(len(parts)), image_counts)
    ids = [part.instance_id(row) for part in parts for row in range(len(part.boxes))]
    return replace(
        parts[0],
        source=parts[0].layout.source,
        chosen=_merge_records(parts),
        instance_ids=pack_ids(ids) if _are_compatible_ids(ids) else None,
        identity_names=tuple({name: None for part in parts for name in part.identity_names}),
        unread=tuple(f"{part.source}: {text}" for part in parts for text in part.unread),
        notes=tuple(f"{part.source}: {text}" for part in parts for text in part.notes),
        protocol=parts[0].protocol if len({part.protocol for part in parts}) == 1 else "coco",
        **fields,
    )


def unify_joints(parts: Sequence[Annotations], skeleton: Skeleton | None) -> list[Annotations]:
    """Each source with the joints of all. Those that it lacks are ABSENT."""
    layout, all_columns = merge_layouts([part.layout for part in parts], skeleton)
    pairs = zip(parts, all_columns, strict=True)
    return [_expand_joints(part, layout, columns) for part, columns in pairs]


def add_absent_joints(parts: list[Annotations], skeleton: Skeleton | None) -> list[Annotations]:
    """`parts`, with the joints of a preset that they all lack appended to the first as ABSENT."""
    if not skeleton or not (absent := find_absent_joints([x.layout for x in parts], skeleton)):
        return parts
    part = parts[0]
    file_columns = list(range(part.layout.count))
    # Results keep the file's joints, in its order.
    classes = range(len(part.class_names))
    columns = {index: part.layout.columns.get(index, file_columns) for index in classes}
    names = (*part.layout.match_names(skeleton), *absent)
    layout = replace(part.layout, count=len(names), names=names, columns=columns, sigmas=())
    return [_expand_joints(part, layout, file_columns), *parts[1:]]


def rename_joints(parts: list[Annotations], mappings: list[Mapping[str, str]]) -> list[Annotations]:
    """The sources with their joints renamed, each by its mapping."""
    pairs = list(zip(parts, mappings, strict=True))
    for mapping in filter(None, mappings):
        # One mapping may apply to several sources, so a name need only be in one of those.
        layouts = [part.layout for part, other in pairs if other == mapping]
        names = [name for x in layouts for name in x.get_names() or make_joint_names(x.count)]
        for name in set(mapping).difference(names):
            raise ConfigError(f"rename: there is no joint {name!r}; {suggest_name(name, names)}")
    return [
        replace(part, layout=part.layout.renamed(mapping)) if mapping else part
        for part, mapping in pairs
    ]


def _expand_joints(part: Annotations, layout: JointLayout, columns: list[int]) -> Annotations:
    """`part` with its joints at `columns` of `layout`, and the others ABSENT."""
    joints = np.tile(np.array([0, 0, ABSENT], np.float32), (len(part.joints), layout.count, 1))
    joints[:, columns] = part.joints
    missing = [name for index, name in enumerate(layout.names or ()) if index not in columns]
    notes = [f"lacks these joints, which get weight 0: {', '.join(missing)}"] if missing else []
    return replace(part, joints=joints, layout=layout, notes=(*part.notes, *notes))


def _gather_images(parts: Sequence[Annotations], indices: list[np.ndarray]) -> dict[str, Any]:
    """The `image_table`, `masks` and `starts` of the images `indices[i]` of each `parts[i]`."""
    pairs = list(zip(parts, indices, strict=True))
    part_indices = np.repeat(np.arange(len(parts)), list(map(len, indices)))
    images = [(part.image_table, index) for part, rows in pairs for index in rows.tolist()]
    ids = [table.get_id(index) for table, index in images]
    if len(parts) > 1 and not _are_compatible_ids(ids):
        ids = [f"{part}:{value}" for part, value in zip(part_indices, ids, strict=True)]
    references = [table.references[index] for table, index in images]
    names = [table.names[index] for table, index in images]
    sizes = np.concatenate([part.sizes[rows] for part, rows in pairs])
    counts = np.concatenate([np.diff(part.starts)[rows] for part, rows in pairs])
    return {
        "image_table": ImageTable(references, names, ids, sizes),
        "masks": _MaskSelection(parts, part_indices, np.concatenate(indices)),
        "starts": compute_offsets(counts),
    }


def _are_compatible_ids(ids: Sequence[int | str]) -> bool:
    return len(set(ids)) == len(ids) and len(set(map(type, ids))) < 2


def _unify_classes(parts: Sequence[Annotations]) -> Sequence[Annotations]:
    """Each source with the classes of all. If their ids collide, they become 1, 2, 3..."""
    if len({(part.class_names, part.category_ids) for part in parts}) == 1:
        return parts
    ids_by_name: dict[str, int | str] = {}
    for part in parts:
        for name, category_id in zip(part.class_names, part.category_ids, strict=True):
            ids_by_name.setdefault(name, category_id)
    ids = tuple(ids_by_name.values())
    ids = ids if _are_compatible_ids(ids) else tuple(range(1, len(ids) + 1))
    indices = {name: index for index, name in enumerate(ids_by_name)}
    return [
        replace(part, classes=classes, class_names=tuple(indices), category_ids=ids)
        for part in parts
        for classes in [np.array([indices[name] for name in part.class_names])[part.classes]]
    ]


def _select_records(
    records: OpenPoseRecords, mask: np.ndarray, image_mask: np.ndarray, instance_mask: np.ndarray
) -> OpenPoseRecords:
    if records.numbers is None:  # augmentation tables are indexed by the record's index in its file
        count = len(mask)
        records = records._replace(numbers=np.arange(count), totals=np.full(count, count))
    person_mask = mask[get_image_indices(records.starts)]
    return OpenPoseRecords(
        (np.cumsum(image_mask) - 1)[records.images[mask]],
        compute_offsets(np.diff(records.starts)[mask]),
        (np.cumsum(instance_mask) - 1)[records.members[person_mask]],
        records.centres[person_mask],
        records.scales[person_mask],
        PackedStrings(records.datasets[row] for row in np.flatnonzero(mask).tolist()),
        **{key: getattr(records, key)[mask] for key in (*_RECORD_FIELDS, "numbers", "totals")},
    )


def _merge_records(parts: Sequence[Annotations]) -> OpenPoseRecords | None:
    image_starts = compute_offsets([len(part) for part in parts])
    instance_starts = compute_offsets([len(part.boxes) for part in parts])
    shifted = [
        records._replace(images=records.images + image, members=records.members + instance)
        for part, image, instance in zip(parts, image_starts, instance_starts, strict=False)
        if (records := part.chosen)
    ]
    if not shifted:
        return None
    keys = ("images", "members", "centres", "scales", *_RECORD_FIELDS)
    return OpenPoseRecords(
        starts=compute_offsets(np.concatenate([np.diff(part.starts) for part in shifted])),
        datasets=PackedStrings(name for part in shifted for name in part.datasets),
        **{key: np.concatenate([getattr(part, key) for part in shifted]) for key in keys},
    )
