"""LmdbReader compared with the lmdb package, and on corrupt files."""

import os
import pickle
import random
import re
from pathlib import Path

import lmdb
import pytest

import torchpose_data as tpd
from tests.support.fuzzing import mutate_bytes
from tests.support.synthetic import linux_only, people, person, write_records
from torchpose_data.caffe.formats.lmdb_reader import LmdbReader
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb


@pytest.fixture(params=[{"lib_version": 0}, {"lib_version": 1}], ids=str)
def env(request, tmp_path):
    with lmdb.open(str(tmp_path), map_size=2**30, sync=False, max_dbs=1, **request.param) as env:
        yield env


def read_items(reader):
    return [(reader.get_key(i).encode(), bytes(reader.get_value(i))) for i in range(len(reader))]


def put_random(env, rng, count, key_size, value_sizes):
    with env.begin(write=True) as transaction:
        for _ in range(count):
            key = rng.randbytes(key_size).hex()[: rng.randint(key_size // 2, key_size)]
            transaction.put(key.encode(), rng.randbytes(rng.choice(value_sizes)))


@pytest.mark.parametrize(
    ("count", "key_size", "value_sizes", "depth"),
    [(1, 8, [5], 1), (200, 9, [0, 1, 2010, 2035, 4072, 4081, 30_000], 2), (9000, 200, [300], 3)],
    ids=["one record", "large values", "deep tree"],
)
def test_records_match_lmdb_after_writes_and_deletes(env, count, key_size, value_sizes, depth):
    rng = random.Random(0)
    for _ in range(3):
        put_random(env, rng, count, key_size, value_sizes)
        with env.begin(write=True) as transaction:
            for key in list(transaction.cursor().iternext(values=False))[1:]:
                if rng.random() < 0.4:
                    transaction.delete(key)
        with env.begin() as transaction:
            assert read_items(LmdbReader(env.path())) == list(transaction.cursor())
    assert env.stat()["depth"] >= depth


def test_empty_or_named_database_is_rejected(env):
    with pytest.raises(tpd.DataError, match="no records"):
        LmdbReader(env.path())
    env.open_db(b"named")
    with pytest.raises(tpd.DataError, match="named databases"):
        LmdbReader(env.path())


def test_truncated_file_is_rejected(env, tmp_path):
    put_random(env, random.Random(0), 40, 8, [10, 9000])
    content, expected = (tmp_path / "data.mdb").read_bytes(), read_items(LmdbReader(tmp_path))
    for size in range(0, len(content) - 4096, 1999):
        (tmp_path / "short.mdb").write_bytes(content[:size])
        with pytest.raises(tpd.DataError, match=r"short\.mdb: the file is (empty|truncated)"):
            LmdbReader(tmp_path / "short.mdb")
    (tmp_path / "short.mdb").write_bytes(content)
    assert read_items(LmdbReader(tmp_path / "short.mdb")) == expected


def test_corrupt_index_is_rejected_or_stays_in_bounds(env, tmp_path):
    rng, error_count = random.Random(0), 0
    put_random(env, rng, 60, 100, [10, 200, 200, 200, 5000])
    content = (tmp_path / "data.mdb").read_bytes()
    for _ in range(500):
        offset = rng.randrange(8) * 4096 + rng.choice([0, 0, 100, 4000])
        part = mutate_bytes(content[offset : offset + 64], rng)[:64].ljust(64, b"\0")
        (tmp_path / "bad.mdb").write_bytes(content[:offset] + part + content[offset + 64 :])
        try:
            reader = LmdbReader(tmp_path / "bad.mdb")
        except tpd.DataError:
            error_count += 1
            continue
        assert [len(value) for _, value in read_items(reader)] == reader._spans[:, 3].tolist()
    assert 25 < error_count < 475


def test_value_outlives_reader_and_no_lock_file_is_written(tmp_path):
    write_lmdb(tmp_path, [b"one", b"two"])
    before = sorted(tmp_path.iterdir())
    assert LmdbReader(tmp_path / "data.mdb").get_value(1) == b"two"
    assert sorted(tmp_path.iterdir()) == before


def test_unpickled_reader_detects_missing_or_replaced_file(tmp_path):
    write_lmdb(tmp_path, [b"one", b"two"])
    pickled = pickle.dumps(LmdbReader(tmp_path))
    assert pickle.loads(pickled).get_value(1) == b"two"
    (tmp_path / "data.mdb").unlink()
    with pytest.raises(tpd.DataError, match="No such file"):
        pickle.loads(pickled).get_value(1)
    write_lmdb(tmp_path, [b"a", b"longer", b"one"])
    with pytest.raises(tpd.DataError, match="changed since it was opened"):
        pickle.loads(pickled).get_value(1)


@linux_only
def test_only_visible_rows_are_read_from_disk(tmp_path):
    def count_bytes_read():
        return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[1])

    file = write_records(tmp_path, *[people([person(j0=(9, 9))], (1000, 500))] * 8) / "data.mdb"
    settings = {"crop_size_x": 64, "crop_size_y": 64}
    tpd.CPMLmdbDataset(file, **settings).__getitems__([0])  # so that no code is left to load
    with file.open() as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, record = count_bytes_read(), file.stat().st_size // 8
    dataset = tpd.CPMLmdbDataset(file, **settings)
    if (opened := count_bytes_read()) == start:
        pytest.skip("this file system does not count its reads")
    dataset.__getitems__([3, 5])
    assert opened - start < record / 20
    assert count_bytes_read() - opened < 2 * record / 4


def test_identity_refers_to_mapped_file(tmp_path):
    write_lmdb(tmp_path / "db", [b"one"])
    write_lmdb(tmp_path / "rebuilt", [bytes(2**14)])
    reader = LmdbReader(tmp_path / "db")
    identity = pickle.loads(pickle.dumps(reader)).identity
    (tmp_path / "rebuilt/data.mdb").replace(reader.file)
    assert reader.identity == identity != LmdbReader(tmp_path / "db").identity


@linux_only
def test_pipe_and_device_are_rejected(tmp_path):
    os.mkfifo(tmp_path / "data.mdb")
    for source in (tmp_path, "/dev/zero"):
        with pytest.raises(tpd.DataError, match="not a regular file"):
            LmdbReader(source)
