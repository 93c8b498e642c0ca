import errno
import os
import shutil
import signal

import pytest

from tests.support.directories import list_names
from torchpose_data import ConfigError
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb
from torchpose_data.tools.output import stage_directory, stage_file


def write_output(output, text="new", callback=lambda: None, expected_bytes=1, **options):
    with stage_directory(output, expected_bytes=expected_bytes, show=False, **options) as directory:
        (directory / "part").mkdir()
        (directory / "part/a.txt").write_text(text)
        callback()


def make_raiser(error):
    def raise_error():
        raise error

    return raise_error


def test_output_appears_only_when_complete(tmp_path):
    output, existed = tmp_path / "a/b/out", []
    write_output(output, callback=lambda: existed.append(output.exists()))
    assert (existed, (output / "part/a.txt").read_text(), list_names(output.parent)) == (
        [False],
        "new",
        ["out"],
    )


@pytest.mark.parametrize(
    ("interrupt", "error_type"),
    [
        (make_raiser(ValueError()), ValueError),
        (make_raiser(KeyboardInterrupt()), KeyboardInterrupt),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
    ],
)
def test_interrupted_run_leaves_nothing_and_keeps_old_output(tmp_path, interrupt, error_type):
    write_output(tmp_path / "out", "old")
    for output in ("out", "a/b/other"):
        with pytest.raises(error_type):
            write_output(tmp_path / output, callback=interrupt, overwrite=True)
    assert (list_names(tmp_path), (tmp_path / "out/part/a.txt").read_text()) == (["out"], "old")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_previous_output_is_replaced_only_with_overwrite(tmp_path):
    (tmp_path / "out").mkdir()
    write_output(tmp_path / "out", "old")
    with pytest.raises(ConfigError, match="--overwrite"):
        write_output(tmp_path / "out")
    write_output(tmp_path / "out", overwrite=True)
    assert (list_names(tmp_path), (tmp_path / "out/part/a.txt").read_text()) == (["out"], "new")


@pytest.mark.parametrize("exists_before_run", [True, False])
def test_unlisted_file_is_never_overwritten(tmp_path, exists_before_run):
    write_output(tmp_path / "out", "old")
    notes = tmp_path / "out/part/notes.txt"
    if exists_before_run:
        notes.touch()
    with pytest.raises(ConfigError, match=r"contains part/notes\.txt"):
        write_output(tmp_path / "out", callback=notes.touch, overwrite=True)
    assert list_names(notes.parent) == ["a.txt", "notes.txt"]


def test_file_input_and_working_directory_are_not_replaced(tmp_path, monkeypatch):
    output = tmp_path / "out"
    write_output(output)
    with pytest.raises(ConfigError, match="is a file"):
        write_output(output / "part/a.txt", overwrite=True)
    with pytest.raises(ConfigError, match="contains the input"):
        write_output(output, overwrite=True, inputs=[output / "part"])
    monkeypatch.chdir(output / "part")
    with pytest.raises(ConfigError, match="working directory"):
        write_output(output, overwrite=True)


def test_foreign_lmdb_is_never_overwritten(tmp_path):
    write_lmdb(tmp_path / "theirs", [bytes(2**16)])
    with stage_directory(tmp_path / "ours", expected_bytes=1, show=False) as directory:
        write_lmdb(directory, [b"ours"])
    shutil.copy(tmp_path / "theirs/data.mdb", tmp_path / "ours")
    for name in ("theirs", "ours"):
        with pytest.raises(ConfigError, match=r"data\.mdb, which is no part of an earlier output"):
            write_output(tmp_path / name, overwrite=True)


def test_output_of_another_command_is_not_replaced(tmp_path):
    write_output(tmp_path / "out", "old")
    with pytest.raises(ConfigError, match="another command"):
        write_output(tmp_path / "out", overwrite=True, marker="data.mdb")
    write_output(tmp_path / "out", overwrite=True, marker="part")
    assert (tmp_path / "out/part/a.txt").read_text() == "new"


def test_new_output_is_synced_before_old_output_is_deleted(tmp_path, monkeypatch):
    output, old_at_sync = tmp_path / "out", {}
    write_output(output, "old")

    def fsync(file):
        texts = {path.read_text() for path in tmp_path.rglob("a.txt")}
        old_at_sync[os.fstat(file if isinstance(file, int) else file.fileno()).st_ino] = (
            "old" in texts
        )

    monkeypatch.setattr(os, "fsync", fsync)
    write_output(output, overwrite=True)
    assert old_at_sync == {
        path.stat().st_ino: True for path in [tmp_path, output, *output.rglob("*")]
    }


def test_symlink_output_stays_a_symlink(tmp_path):
    write_output(tmp_path / "disk/out", "old")
    (tmp_path / "link").symlink_to(tmp_path / "disk/out")
    write_output(tmp_path / "link", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "disk/out/part/a.txt").read_text() == "new"


def test_concurrent_run_is_rejected(tmp_path):
    def start_second_run():
        with pytest.raises(ConfigError, match="another run"):
            write_output(tmp_path / "out", "second")

    write_output(tmp_path / "out", "first", callback=start_second_run)
    assert (tmp_path / "out/part/a.txt").read_text() == "first"


def test_old_output_is_restored_after_killed_run(tmp_path):
    write_output(tmp_path / "out", "old")
    (tmp_path / ".out.partial/new").mkdir(parents=True)
    (tmp_path / "out").rename(tmp_path / ".out.partial/old")
    with pytest.raises(ConfigError, match="--overwrite"):
        write_output(tmp_path / "out")
    assert (list_names(tmp_path), (tmp_path / "out/part/a.txt").read_text()) == (["out"], "old")


def test_full_disk_is_reported_before_and_during_run(tmp_path):
    with pytest.raises(OSError, match="not enough space"):
        write_output(tmp_path / "out", expected_bytes=2 * shutil.disk_usage(tmp_path).total)
    with pytest.raises(OSError, match="disk filled up"):
        write_output(tmp_path / "out", callback=make_raiser(OSError(errno.ENOSPC, "")))
    assert list_names(tmp_path) == []


def test_file_is_replaced_atomically_and_only_with_overwrite(tmp_path):
    def write_file(text, callback=lambda: None, is_previous_output=lambda _: True, **options):
        with stage_file(
            tmp_path / "a.txt", is_previous_output=is_previous_output, **options
        ) as path:
            path.write_text(text)
            callback()

    write_file("old")
    with pytest.raises(ConfigError, match="--overwrite"):
        write_file("new")
    with pytest.raises(ConfigError, match="is an input"):
        write_file("new", overwrite=True, inputs=[tmp_path / "a.txt"])
    with pytest.raises(ConfigError, match="no earlier output of this command"):
        write_file("new", is_previous_output=lambda _: False, overwrite=True)
    with pytest.raises(KeyError):
        write_file("new", make_raiser(KeyError()), overwrite=True)
    assert (tmp_path / "a.txt").read_text() == "old"
    write_file("new", overwrite=True)
    assert (list_names(tmp_path), (tmp_path / "a.txt").read_text()) == (["a.txt"], "new")
