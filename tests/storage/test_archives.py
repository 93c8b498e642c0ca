"""Archive members are read by range and equal the files that were packed, or the error says why."""

import io
import os
import pickle
import random
import struct
import tarfile
import zipfile

import pytest

from tests.support.fuzzing import mutate_bytes
from torchpose_data import DataError
from torchpose_data.storage import archive_formats
from torchpose_data.storage.factory import open_location
from torchpose_data.storage.files import get_version, is_directory, is_file, list_files, read_range

FILES = {
    "a.jpg": random.Random(0).randbytes(3000),
    "empty.jpg": b"",
    "sub/ü b.jpg": b"abc" * 500,
    f"{'long' * 20}/{'name' * 15}.jpg": b"long name",
}


class UnseekableFile(io.RawIOBase):
    """Makes zipfile write a data descriptor after each member."""

    def __init__(self, file):
        self.write = file.write


def write_zip(path, files=FILES, method=zipfile.ZIP_STORED, is_streamed=False, zip64=False):
    with (
        open(path, "wb") as file,
        zipfile.ZipFile(UnseekableFile(file) if is_streamed else file, "w", method) as archive,
    ):
        for name, data in files.items():
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
        archive.comment = b"a comment"
    return path


def write_tar(path, files=FILES, mode="w", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            info.mtime = 0.5  # needs a PAX header, as WebDataset's members do
            archive.addfile(info, io.BytesIO(data))
    return path


def assert_members_equal(root, files=FILES):
    assert [member.key for member in list_files(root, (".jpg",))] == sorted(files)
    for name, data in files.items():
        assert read_range(root / name) == (data, get_version(root / name))
        for start, stop in [(0, 5), (2, 700), (1000, None), (9000, 9001)]:
            assert read_range(root / name, start, stop)[0] == data[start:stop]


@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_zip_members_equal_files(tmp_path, method, is_streamed, zip64):
    path = write_zip(tmp_path / "a.zip", FILES, method, is_streamed, zip64)
    assert_members_equal(open_location(path))


def test_zip64_directory_and_prepended_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 4)
    path = write_zip(tmp_path / "a.zip", zip64=True)
    assert b"PK\6\6" in path.read_bytes()
    path.write_bytes(b"a self-extractor" + path.read_bytes())
    assert_members_equal(open_location(path))


def test_zip_with_a_different_extra_field_for_each_member(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.mkdir("sub")
        for size, (name, data) in enumerate(FILES.items()):
            info = zipfile.ZipInfo(name)
            info.extra = struct.pack("<HH", 0xD935, size) + bytes(size)
            archive.writestr(info, data)
            info.extra = b""  # only the local header has it
    assert_members_equal(open_location(tmp_path / "a.zip"))


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_members_equal_files(tmp_path, format):
    files = {f"./{name}": data for name, data in FILES.items()}
    assert_members_equal(open_location(write_tar(tmp_path / "a.tar", files, format=format)))


def test_tar_hard_link_is_resolved_and_symlink_is_not_followed(tmp_path):
    (directory := tmp_path / "images").mkdir()
    (directory / "a.jpg").write_bytes(b"content")
    os.link(directory / "a.jpg", directory / "b.jpg")
    (directory / "c.jpg").symlink_to(directory / "a.jpg")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(directory, "images")
    expected = {"images/a.jpg": b"content", "images/b.jpg": b"content"}
    assert_members_equal(open_location(tmp_path / "a.tar"), expected)


def test_later_tar_member_replaces_earlier_one(tmp_path):
    path = write_tar(write_tar(tmp_path / "a.tar"), {"a.jpg": b"new"}, "a")
    assert_members_equal(open_location(path), FILES | {"a.jpg": b"new"})


def test_glob_and_list_of_shards(tmp_path):
    shards = [
        write_tar(tmp_path / f"{i}.tar", dict([item])) for i, item in enumerate(FILES.items())
    ]
    for specifier in (tmp_path / "*.tar", shards, [tmp_path / "[01].tar", *shards[2:]]):
        assert_members_equal(open_location(specifier))


def test_name_in_two_shards_raises_when_it_is_read(tmp_path):
    write_tar(tmp_path / "0.tar")
    write_tar(tmp_path / "1.tar", {"a.jpg": b"other"})
    root = open_location(tmp_path / "*.tar")
    assert read_range(root / "empty.jpg")[0] == b""
    with pytest.raises(DataError, match=r"a\.jpg: is in both .*0\.tar and .*1\.tar"):
        read_range(root / "a.jpg")


def test_path_continues_into_archive(tmp_path):
    write_zip(tmp_path / "a.zip")
    directory = open_location(tmp_path / "a.zip/sub")
    assert is_directory(directory)
    assert not is_directory(directory.parent / "su")
    assert is_file(directory / "../a.jpg")
    assert not is_file(directory)


def test_directory_with_archive_suffix_is_a_directory(tmp_path):
    (tmp_path / "a.zip").mkdir()
    assert open_location(tmp_path / "a.zip") == tmp_path / "a.zip"


@pytest.mark.parametrize("write", [write_zip, write_tar])
def test_name_cannot_leave_archive(tmp_path, write):
    (tmp_path / "outside.jpg").write_bytes(b"private")
    path = write(tmp_path / f"a.{write.__name__[-3:]}", {"../outside.jpg": b"x", "a.jpg": b"y"})
    root = open_location(path)
    assert_members_equal(root, {"a.jpg": b"y"})
    for name in ("../outside.jpg", "sub/../../outside.jpg", str(tmp_path / "outside.jpg")):
        with pytest.raises(DataError, match="is outside"):
            read_range(root / name)


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tgz", "a.tar"])
@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz"])
def test_compressed_tar_is_rejected(tmp_path, name, mode):
    with pytest.raises(DataError, match="compressed tar, which cannot be read by range"):
        open_location(write_tar(tmp_path / name, mode=mode))


@pytest.mark.parametrize("size", [0, 100, 1536, 2000, 4608])
@pytest.mark.parametrize("write", [write_zip, write_tar])
def test_truncated_archive_is_rejected(tmp_path, write, size):
    path = write(tmp_path / f"a.{write.__name__[-3:]}")
    os.truncate(path, size)
    with pytest.raises(DataError, match=f"{path.name}: .*cut short"):
        open_location(path)


@pytest.mark.parametrize("name", ["a.zip", "*.tar"])
def test_missing_archive_is_named(tmp_path, name):
    with pytest.raises(DataError, match=f"{name[1:]}: .*no.* archive"):
        open_location(tmp_path / name)


def test_corrupt_zip_member_fails_its_crc(tmp_path):
    path = write_zip(tmp_path / "a.zip")
    path.write_bytes(path.read_bytes().replace(b"abcabc", b"abcabd", 1))
    with pytest.raises(DataError, match=r"a\.zip/sub/ü b\.jpg: is damaged"):
        read_range(open_location(path) / "sub/ü b.jpg")


def test_unsupported_compression_is_named(tmp_path):
    root = open_location(write_zip(tmp_path / "a.zip", method=zipfile.ZIP_BZIP2))
    with pytest.raises(DataError, match=r"a\.jpg: uses compression method 12"):
        read_range(root / "a.jpg")


@pytest.mark.parametrize(("size", "message"), [(2**31, "past the limit"), (10, "is damaged")])
def test_member_is_never_inflated_past_its_stated_size_or_the_limit(tmp_path, size, message):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jpg", bytes(10**6))
        archive.getinfo("a.jpg").file_size = size
    with pytest.raises(DataError, match=message):
        read_range(open_location(tmp_path / "a.zip") / "a.jpg")


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_archive_that_changes_during_a_run_raises(tmp_path, change):
    root = open_location(write_tar(tmp_path / "a.tar"))
    if change == "replace":
        os.replace(write_tar(tmp_path / "b.tar", {"a.jpg": bytes(3000)}), tmp_path / "a.tar")
    else:
        os.unlink(tmp_path / "a.tar")
    with pytest.raises(DataError, match=r"a\.tar/a\.jpg: .*(changed|cannot read the archive)"):
        read_range(root / "a.jpg")


def test_archive_is_listed_once(tmp_path, monkeypatch):
    root = open_location(write_zip(tmp_path / "a.zip"))
    monkeypatch.setattr(archive_formats, "list_members", None)
    assert_members_equal(pickle.loads(pickle.dumps(root)))
    assert_members_equal(open_location(tmp_path / "a.zip"))


@pytest.mark.parametrize("write", [write_zip, write_tar])
def test_mutated_archive_raises_only_data_errors(tmp_path, write):
    rng = random.Random(0)
    suffix = write.__name__[-3:]
    original = write(tmp_path / f"a.{suffix}", {"a.jpg": b"abc", "b.jpg": b"de"}).read_bytes()
    error_count = 0
    for index in range(300):
        (path := tmp_path / f"{index}.{suffix}").write_bytes(
            mutate_bytes(original, rng, prefix_length=4000)
        )
        try:
            for member in list_files(open_location(path), (".jpg",)):
                data = read_range(member)[0]
                assert suffix == "tar" or data in (b"abc", b"de")  # a tar has no CRC of contents
        except DataError:
            error_count += 1
    assert error_count > 50
