"""Validation of a custom source's records, since kernels do not check their input."""

import numpy as np

from ..annotations.arrays import to_reference
from ..annotations.instances import complete_boxes
from ..core.errors import DataError
from ..core.limits import MAX_COORDINATE
from ..images.reader import ImageReader
from ..storage.encoded import EncodedStore
from ..storage.location import Location
from .base import Instances, Record, Source
from .conversions import to_corners


def validate_record(record: Record, i: int, source: Source, reader: ImageReader) -> Record:
    """Record `i` with its image opened, and all optional values filled in."""
    image = to_reference(record.image, Location(EncodedStore("the image", [record.image]), "0"))
    opened = reader.open(image, record.size and tuple(record.size))
    size = opened.layout[:2]
    instances = validate_instances(record.instances, source)
    if instances.boxes is None:
        boxes = np.zeros((count := len(instances.joints), 4))
        complete_boxes(boxes, instances.joints, np.tile(size, (count, 1)), "instance {}".format)
        instances = instances._replace(boxes=to_corners(boxes))
    image_id = i if record.image_id is None else record.image_id
    return Record(image, instances, image_id, size, record.mask, None, record.origin, opened)


def validate_instances(instances: Instances, source: Source) -> Instances:
    """`instances` as new arrays of the dtypes that kernels take. Missing boxes stay None."""
    joint_count = len(source.skeleton.stored) if source.skeleton else 0
    joints = np.array(instances.joints, np.float64)
    joints = joints if joints.size else joints.reshape(len(joints), joint_count, 3)
    if joints.shape[1:] != (joint_count, 3):
        raise DataError(f"its joints have the shape {joints.shape}; give (N, {joint_count}, 3)")
    joints[np.isnan(joints).any(2)] = 0
    joints[joints[..., 2] <= 0, :2] = 0
    count = len(joints)
    boxes = np.zeros((count, 4)) if instances.boxes is None else np.array(instances.boxes, float)
    classes = np.zeros(count) if instances.classes is None else np.asarray(instances.classes)
    if boxes.size != 4 * count or classes.shape != (count,):
        raise DataError(f"it has {count} instances; give each one box and one class")
    if not (abs(np.append(joints, boxes)) <= MAX_COORDINATE).all():
        raise DataError(f"a joint or a box is not within {MAX_COORDINATE:,.0f} pixels of 0")
    if not np.isin(classes, range(class_count := len(source.class_names))).all():
        raise DataError(f"its classes are {classes.tolist()}, but `class_names` has {class_count}")
    corners = None if instances.boxes is None else boxes.reshape(-1, 4)
    return Instances(joints, corners, classes.astype(np.int64))
