"""The LMDB record of the CPMData layers: an image, its people and its masks as one Datum."""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from ...core.errors import DataError
from ...core.jit import kernel
from ...core.limits import MAX_COORDINATE
from ...images.files import validate_image_size
from .datum import Datum, encode_datum_envelope, read_datum
from .lmdb_reader import LmdbReader

HIDDEN, VISIBLE, UNLABELLED, ABSENT = range(4)  # a joint's flag; ABSENT: not in this dataset
METADATA_PLANE, MISS_PLANE, ALL_PLANE = 3, 4, 5
MAX_OTHER_PEOPLE = 255  # the count is one byte
CUSTOM_MARK = "_custom"  # suffix of the dataset name if the stored joints are not a preset's
SKELETON_FILE = "skeleton.yaml"  # beside data.mdb, in a database of custom joints
_SIZE_ROW, _COUNTERS_ROW, _CENTER_ROW, _SCALE_ROW, _JOINT_ROW, _OTHERS_ROW = 1, 2, 3, 4, 5, 8
_COUNTERS = struct.Struct("<3B3f")  # is_validation, other people, people_index; three floats
_MAX_PROBED_RECORDS = 100
_HEADER_COLUMNS = 32
_NAME_BYTES = 32


class Metadata(NamedTuple):
    """Plane 3 of a record. People are float32 and as stored, the main person first."""

    dataset: str
    height: int  # of the image before any padding
    width: int
    joints: np.ndarray  # (people, K, 3): x, y, flag
    centres: np.ndarray  # (people, 2)
    scales: np.ndarray  # (people,): height / 368
    is_validation: bool = False
    people_index: int = 1
    annolist_index: int = 1
    number: int = 0
    total: int = 1


def get_stored_size(metadata: Metadata) -> tuple[int, int]:
    """Return the height and width of the image, padded until the metadata fits."""
    people, joints, _ = metadata.joints.shape
    rows, columns = _get_metadata_size(people - 1, joints)
    return max(metadata.height, rows), max(metadata.width, columns, len(metadata.dataset))


def _get_metadata_size(other_count: int, joint_count: int) -> tuple[int, int]:
    """Return the rows and columns that the metadata occupies."""
    rows = _OTHERS_ROW + (1 + 4 * other_count if other_count > 0 else 0)
    return rows, max(4 * joint_count, 4 * other_count, _COUNTERS.size)


def is_record(datum: Datum) -> bool:
    """Return whether this is a pose record. Only metadata tells 4 planes from BGRA."""
    if datum.encoded:
        return False
    return datum.channels in (5, 6) or (datum.channels == 4 and _read_header(datum) is not None)


def make_not_record_error(datum: Datum) -> DataError:
    actual = "an encoded image" if datum.encoded else f"a Datum of {datum.channels} channels"
    return DataError(
        f"got {actual} and no pose metadata; read an ordinary Caffe database with DatumLmdbDataset"
    )


def read_first_datum(database: LmdbReader) -> Datum:
    """Return the first that parses, so that a corrupt record does not hide the type."""
    errors = []
    for index in range(min(len(database), _MAX_PROBED_RECORDS)):
        try:
            return read_datum(database.get_value(index))
        except DataError as error:
            errors.append(f"{database.where(index)}: {error}")
    raise DataError(errors[0])


def validate_supported(database: LmdbReader) -> None:
    """Reject openpose_train's databases, whose metadata would be misread."""
    try:
        header = _read_header(read_first_datum(database))
    except DataError:
        return  # corruption is reported per record
    if header is not None and _lacks_validation_byte(header[_COUNTERS_ROW]):
        raise DataError(
            f"{database.name}: was written by openpose_train for its OPData layer, which is not "
            "supported; train from the COCO annotations with CPMDataset, or make an LMDB of them "
            "with `torchpose-data build`"
        )


def _read_header(datum: Datum) -> np.ndarray | None:
    """Return the start of the first three metadata rows; None if there is no metadata."""
    if datum.encoded or datum.channels not in (1, 4, 5, 6):
        return None
    try:
        plane = datum.get_planes()[METADATA_PLANE if datum.channels > 1 else 0]
    except DataError:
        return None
    header = plane[: _COUNTERS_ROW + 1, :_HEADER_COLUMNS]
    if len(header) <= _COUNTERS_ROW or header.shape[1] < _COUNTERS.size:
        return None
    if header.dtype != np.uint8:  # bytes stored as floats, perhaps signed
        header = np.nan_to_num(header).clip(-128, 255).astype(np.int16).astype(np.uint8)
    has_size = all(map(_is_count, struct.unpack_from("<2f", header[_SIZE_ROW])))
    has_extra = header[_SIZE_ROW, 8:].any() or header[_COUNTERS_ROW, _COUNTERS.size :].any()
    return header if has_size and not has_extra else None


def _lacks_validation_byte(counters: np.ndarray) -> bool:
    """The row ends with the record count, a float whose last byte is never 0.

    Without the leading is_validation byte, that number starts and ends one byte earlier.
    """
    total, last_byte = struct.unpack_from("<fB", counters.tobytes(), _COUNTERS.size - 5)
    return last_byte == 0 and _is_count(total)


def _is_count(value: float) -> bool:
    return 1 <= value < 2**32 and value.is_integer()


def read_record_planes(datum: Datum) -> np.ndarray:
    """Return the (4, 5 or 6, height, width) bytes of a record. Four planes have no mask."""
    if not is_record(datum):
        raise make_not_record_error(datum)
    planes = datum.get_planes()
    validate_image_size(datum.height, datum.width)
    if datum.data:
        return planes
    # Negative values come from a signed C char.
    if not ((planes >= -128) & (planes <= 255) & (planes == np.rint(planes))).all():
        raise DataError("float_data holds values that are not bytes; rebuild the database")
    return planes.astype(np.int16).astype(np.uint8)


def read_metadata(plane: np.ndarray, joint_count: int) -> Metadata:
    """Parse and validate a metadata plane that stores `joint_count` joints per person."""
    row_count, column_count = plane.shape
    other_count = plane.item(_COUNTERS_ROW, 1) if min(plane.shape) >= _OTHERS_ROW else 0
    min_rows, min_columns = _get_metadata_size(other_count, joint_count)
    if min_rows > row_count or min_columns > column_count:
        raise DataError(
            f"{other_count + 1} people of {joint_count} joints need {min_columns} x {min_rows} "
            f"bytes of metadata, but the record is {column_count} x {row_count}; check "
            "np_in_lmdb, or rebuild the database"
        )
    header = plane[: _COUNTERS_ROW + 1].tobytes()
    is_validation, _, people_index, *counters = _COUNTERS.unpack_from(
        header, _COUNTERS_ROW * column_count
    )
    height, width = struct.unpack_from("<2f", header, _SIZE_ROW * column_count)
    if not (1 <= height <= row_count and 1 <= width <= column_count):
        raise _make_metadata_error(
            f"an image of {width:g} x {height:g} in planes of {plane.shape[::-1]}"
        )
    if not math.hypot(*counters) < 2**32:
        raise _make_metadata_error(f"the record counters {counters}")
    joints, centres, scales, extra_count, is_valid = _read_people(plane, other_count, joint_count)
    if extra_count:
        raise make_joint_count_error(joint_count, joint_count + extra_count)
    if not is_valid:
        raise _make_metadata_error(_describe_invalid_person(joints, centres, scales))
    name = header[: min(_NAME_BYTES, column_count)].partition(b"\0")[0].decode("latin-1")
    annolist_index, number, total = counters
    return Metadata(
        name, int(height), int(width), joints, centres, scales, bool(is_validation),
        people_index, int(annolist_index), int(number), int(total),
    )  # fmt: skip


def read_dataset_name(datum: Datum) -> str:
    """Return "" for a corrupt record, whose error is raised when it is loaded."""
    try:
        name = read_record_planes(datum)[METADATA_PLANE, 0, :_NAME_BYTES].tobytes()
    except DataError:
        return ""
    return name.partition(b"\0")[0].decode("latin-1")


def make_joint_count_error(expected: int, actual: int) -> DataError:
    hints = {17: "set num_parts=56, np_in_lmdb=17", 16: "set num_parts=43, np_in_lmdb=16"}
    return DataError(
        f"the record holds {actual} joints per person, but np_in_lmdb is {expected}; "
        f"{hints.get(actual, 'give the skeleton that the database was built with')}"
    )


@kernel
def _read_people(
    plane: np.ndarray, other_count: int, joint_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, bool]:
    """Return joints, centres, scales, the count of extra stored joints, and validity."""
    joints = np.empty((other_count + 1, joint_count, 3), np.float32)
    centres = np.empty((other_count + 1, 2), np.float32)
    scales = np.empty(other_count + 1, np.float32)
    is_valid = True
    for person in range(other_count + 1):
        other = person - 1
        row = _OTHERS_ROW + other_count + 1 + 3 * other if person else _JOINT_ROW
        for joint in range(joint_count):
            x, y = _read_float(plane, row, joint), _read_float(plane, row + 1, joint)
            flag = _read_float(plane, row + 2, joint)
            if flag >= UNLABELLED:
                x = y = np.float32(0)  # exporters store arbitrary coordinates here
            joints[person, joint] = x, y, flag
            is_valid &= float(abs(x) + abs(y)) <= MAX_COORDINATE and flag in (0.0, 1.0, 2.0, 3.0)
        row = _OTHERS_ROW + other if person else _CENTER_ROW
        centres[person] = _read_float(plane, row, 0), _read_float(plane, row, 1)
        row = _OTHERS_ROW + other_count if person else _SCALE_ROW
        scales[person] = _read_float(plane, row, max(other, 0))
    is_valid &= abs(centres[0, 0]) + abs(centres[0, 1]) <= MAX_COORDINATE and 0 < scales[0] < np.inf
    stored_count = joint_count
    for column in range(4 * joint_count, min(plane.shape[1], 4 * joint_count + 512)):
        if (
            plane[_JOINT_ROW, column]
            | plane[_JOINT_ROW + 1, column]
            | plane[_JOINT_ROW + 2, column]
        ):
            stored_count = column // 4 + 1
    return joints, centres, scales, stored_count - joint_count, is_valid


@kernel
def _read_float(plane: np.ndarray, row: int, index: int) -> np.float32:
    bits = 0
    for byte in range(4):
        bits |= int(plane[row, 4 * index + byte]) << 8 * byte
    return np.uint32(bits).view(np.float32)


def _describe_invalid_person(joints: np.ndarray, centres: np.ndarray, scales: np.ndarray) -> str:
    is_out_of_range = ~(np.abs(joints[..., :2]).sum(axis=2, dtype=np.float64) <= MAX_COORDINATE)
    for person, joint in np.argwhere(is_out_of_range | ~np.isin(joints[..., 2], range(4))):
        return f"x, y, flag = {joints[person, joint].tolist()} for joint {joint} of person {person}"
    return f"the main person has a scale of {scales[0]:g} and a centre of {centres[0].tolist()}"


def _make_metadata_error(actual: str) -> DataError:
    return DataError(f"invalid metadata: {actual}; correct the annotation and rebuild the database")


def write_record(
    allocate: Callable[[int], np.ndarray],
    image: np.ndarray,
    metadata: Metadata,
    mask_miss: np.ndarray | None,
    mask_all: np.ndarray | None,
) -> memoryview:
    """Return the LMDB value for a BGR `image`, in the uint8 array from `allocate(length)`.

    Without `mask_miss` nothing is ignored. Without `mask_all` there are five planes, as for MPII.
    """
    other_count = len(metadata.joints) - 1
    if other_count > MAX_OTHER_PEOPLE:
        raise DataError(
            f"{other_count} other people do not fit a record, which holds {MAX_OTHER_PEOPLE}; "
            "train from the annotations with CPMDataset"
        )
    shape = (5 if mask_all is None else 6, *get_stored_size(metadata))
    header, trailer = encode_datum_envelope(shape)
    message = allocate(len(header) + math.prod(shape) + len(trailer))
    message.data[: len(header)] = header
    message.data[-len(trailer) :] = trailer
    planes = message[len(header) : -len(trailer)].reshape(shape)
    unpadded = planes[:, : metadata.height, : metadata.width]
    if unpadded.shape != shape:
        planes[:3], planes[3:] = 128, 0
    # cv2.split is ten times as fast as a transposed copy, but silently skips planes of another
    # size than the image, which broadcast_to rules out.
    image = np.broadcast_to(np.asarray(image, np.uint8), (metadata.height, metadata.width, 3))
    cv2.split(image, list(unpadded[:3]))
    unpadded[MISS_PLANE] = 255 if mask_miss is None else mask_miss
    if mask_all is not None:
        unpadded[ALL_PLANE] = mask_all
    planes[METADATA_PLANE] = 0
    for row, content in zip(planes[METADATA_PLANE], _encode_metadata_rows(metadata), strict=False):
        row.data[: len(content)] = content
    return message.data


def _encode_metadata_rows(metadata: Metadata) -> list[bytes]:
    joints = np.array(metadata.joints, np.float32)
    joints[joints[..., 2] == UNLABELLED, :2] = 0  # Caffe's layer draws them otherwise
    centres, scales = metadata.centres, metadata.scales
    other_count = len(joints) - 1
    counters = _COUNTERS.pack(
        metadata.is_validation, other_count, min(metadata.people_index, 255),
        metadata.annolist_index, metadata.number, metadata.total,
    )  # fmt: skip
    floats = [(metadata.height, metadata.width), centres[0], scales[:1], *joints[0].T]
    if other_count:
        floats += [*centres[1:], scales[1:], *(row for person in joints[1:] for row in person.T)]
    size, *people = (np.asarray(row, "<f4").tobytes() for row in floats)
    return [metadata.dataset.encode("ascii"), size, counters, *people]
