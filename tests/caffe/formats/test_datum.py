"""The zero-copy Datum reader and the writer, compared with protobuf."""

import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from tests.support.datum_message import Datum
from tests.support.fuzzing import mutate_bytes
from tests.support.synthetic import serialize_datum
from torchpose_data import DataError
from torchpose_data.caffe.formats.datum import encode_datum_envelope, read_datum

NUMBERS = ("channels", "height", "width", "label")


def make_random_message(rng):
    fields = {key: rng.choice([0, 1, 127, 128, 70_000, -1, 2**31 - 1, -(2**31)]) for key in NUMBERS}
    fields |= {"data": rng.randbytes(rng.choice([0, 3, 200])), "encoded": rng.random() < 0.5}
    fields["float_data"] = [rng.uniform(-9, 9) for _ in range(rng.choice([0, 1, 30]))]
    return Datum(**{k: v for k, v in fields.items() if rng.random() < 0.8}).SerializeToString()


def assert_matches_protobuf(message):
    actual, expected = read_datum(memoryview(message)), Datum.FromString(message)
    for key in (*NUMBERS, "data", "encoded"):
        assert getattr(actual, key) == getattr(expected, key)
    assert message[actual.data_offset :].startswith(expected.data)
    np.testing.assert_array_equal(
        [] if actual.floats is None else actual.floats, expected.float_data
    )


def test_single_and_merged_datums_match_protobuf():
    rng = random.Random(0)
    for _ in range(500):
        assert_matches_protobuf(make_random_message(rng))
        assert_matches_protobuf(make_random_message(rng) + make_random_message(rng))


@pytest.mark.parametrize(
    "extra",
    [b"\x32\x08" + np.float32([1, 2]).tobytes(), b"\x40\x05", b"\x4a\x02ab", b"\x51" + bytes(8)],
    ids=["packed floats", "unknown number", "unknown bytes", "unknown double"],
)
def test_alternative_encodings_match_protobuf(extra):
    assert_matches_protobuf(Datum(channels=3, float_data=[7]).SerializeToString() + extra)


def test_corrupt_message_is_rejected_or_matches_protobuf():
    rng, parsed_count = random.Random(0), 0
    for _ in range(5000):
        message = mutate_bytes(make_random_message(rng), rng)
        try:
            read_datum(memoryview(message))
            assert_matches_protobuf(message)
            parsed_count += 1
        except DataError:
            pass
        except DecodeError:
            pytest.fail(f"read {message!r}, which protobuf rejects")
    assert 500 < parsed_count < 4500


def test_written_bytes_equal_protobuf():
    planes = np.arange(2 * 3 * 130).reshape(2, 3, 130).astype(np.uint8)
    assert planes.tobytes().join(encode_datum_envelope(planes.shape)) == serialize_datum(planes)


def test_pixels_are_not_copied():
    message = serialize_datum(np.ones((3, 4, 5), np.uint8))
    assert np.shares_memory(
        read_datum(memoryview(message)).get_planes(), np.frombuffer(message, "u1")
    )


@pytest.mark.parametrize("shape", [(3, 4, 6), (-3, -4, 5), (0, 4, 5)])
def test_shape_mismatch_is_rejected(shape):
    message = Datum(data=bytes(60), **dict(zip(NUMBERS, shape, strict=False))).SerializeToString()
    with pytest.raises(DataError, match="holds 60 values"):
        read_datum(memoryview(message)).get_planes()


def test_raw_datum_with_label_zero_matches_protobuf():
    message = serialize_datum(np.ones((3, 130, 5), np.uint8))
    for trailer in (b"", b"\x28\x07", b"\x38\x01"):
        assert_matches_protobuf(message + trailer)
    with pytest.raises(DataError, match="ends inside a field"):
        read_datum(memoryview(message[:20] + message[21:-2]))
