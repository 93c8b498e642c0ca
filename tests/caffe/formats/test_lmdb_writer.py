import pytest

from tests.support.directories import list_names
from tests.support.format_conversion import read_lmdb_values
from torchpose_data import ConfigError
from torchpose_data.caffe.formats import lmdb_writer
from torchpose_data.caffe.formats.lmdb_writer import LmdbWriter, write_lmdb


@pytest.mark.parametrize("sizes", [[1] * 40_000, [2_100] * 1_500, [5, 3 * 2**20, 0, 4_097, 2**24]])
def test_map_size_grows_for_any_value_size(tmp_path, sizes):
    values = [bytes([n % 251]) * size for n, size in enumerate(sizes)]
    assert write_lmdb(tmp_path, values) == len(values)
    assert list_names(tmp_path) == ["data.mdb"]
    assert read_lmdb_values(tmp_path) == {b"%07d" % n: value for n, value in enumerate(values)}


def test_mdb_file_appears_only_when_complete(tmp_path, monkeypatch):
    with LmdbWriter(tmp_path / "a") as writer:
        writer.append(bytes(2**21))
        writer.append(bytes(2**21))
        assert not list(tmp_path.rglob("*.mdb"))
    with pytest.raises(ConfigError, match="already holds"):
        LmdbWriter(tmp_path / "a")
    monkeypatch.setattr(lmdb_writer, "MAX_RECORDS", 2)
    with pytest.raises(ConfigError, match="at most 2"):
        write_lmdb(tmp_path / "b", [b"x"] * 3)
    assert list_names(tmp_path / "b") == []


def test_failed_write_raises_os_error(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*data\.mdb"):
            write_lmdb(tmp_path, [bytes(2**20)] * 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list_names(tmp_path) == []
