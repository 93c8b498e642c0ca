"""The command line's output for common mistakes."""

import io
import multiprocessing
import pickle
import re
import sys
from importlib.metadata import version

import pytest
from torch._utils import ExceptionWrapper

import torchpose_data as tpd
from tests.support.annotation_files import write_image
from torchpose_data.cli import commands
from torchpose_data.cli import main as cli


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line beside a YOLO dataset, and returns its exit status or its error."""
    write_image(tmp_path / "images/a.jpg")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.txt").write_text("0 .5 .5 .5 .5 .4 .4 .5 .5 .6 .6")
    (tmp_path / "data.yaml").write_text("{train: images, names: [cat], kpt_shape: [3, 2]}")
    monkeypatch.chdir(tmp_path)

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["torchpose-data", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code

    return run_command


def test_version_is_printed(run, capsys):
    assert run("--version") == 0
    assert capsys.readouterr().out == version("torchpose-data") + "\n"


def test_help_summaries_are_not_truncated(run, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run("--help") == 0
    assert "..." not in capsys.readouterr().out.partition("Commands:")[2]


@pytest.mark.parametrize("name", ["export", "mean", "build", "export-prototxt"])
def test_override_in_output_position_is_rejected(run, tmp_path, name):
    assert "stride=4 looks like a setting" in run(f"{name} data.yaml stride=4")
    assert not (tmp_path / "stride=4").exists()


def test_build_requires_an_output(run):
    assert "then the output directory" in run("build data.yaml")


def test_experiment_or_lmdb_is_rejected_as_annotations(run, tmp_path):
    (tmp_path / "run.yaml").write_text("train: {type: CPMDataset, source: data.yaml}")
    assert "is an experiment" in run("build run.yaml db")
    assert run("build data.yaml db") == 0
    with pytest.raises(tpd.DataError, match="is an LMDB"):
        tpd.CPMDataset("db")


def test_build_keeps_flip_idx_with_a_custom_skeleton(run, tmp_path):
    config = "{train: images, names: [cat], kpt_shape: [3, 2], flip_idx: [0, 2, 1]}"
    (tmp_path / "data.yaml").write_text(config)
    (tmp_path / "limbs.yaml").write_text("{joints: [a, b, c], limbs: [[a, b]]}")
    assert run("build data.yaml db --skeleton limbs.yaml") == 0
    assert tpd.CPMLmdbDataset("db").skeleton.indices.mirror.tolist() == [0, 2, 1]


@pytest.mark.filterwarnings("always:.*nothing is flipped")
def test_warning_is_one_line(run, capsys):
    assert run("preview data.yaml --samples 1") == 0
    assert re.fullmatch(r"warning: .*nothing is flipped.*\n", capsys.readouterr().err)


def test_killed_worker_error_is_one_line(run, monkeypatch):
    before = set(multiprocessing.active_children())
    original_iter = tpd.Loader.__iter__

    def iterate_and_kill_workers(loader):
        for batch in original_iter(loader):
            for worker in set(multiprocessing.active_children()) - before:
                worker.kill()
            yield batch

    monkeypatch.setattr(tpd.Loader, "__iter__", iterate_and_kill_workers)
    message = run("bench data.yaml flip_prob=0 --workers 1 --seconds 30")
    assert re.fullmatch(r"error: \w*oader worker .* killed by .*", message)


def test_other_runtime_error_propagates(run, monkeypatch):
    def raise_bug(*arguments, **keywords):
        raise RuntimeError("a bug")

    monkeypatch.setattr(commands, "check", raise_bug)
    with pytest.raises(RuntimeError, match="a bug"):
        run("check data.yaml")


def test_error_text_escapes_control_characters():
    error = pickle.loads(pickle.dumps(tpd.DataError("a\x1b[2J\nno faults: é", "second line")))
    assert str(error) == "a\\x1b[2J\\nno faults: é\nsecond line"


def test_worker_error_keeps_its_traceback_lines():
    try:
        raise tpd.DataError("a\nb")
    except tpd.DataError:
        wrapped = ExceptionWrapper(where="in DataLoader worker process 0")
    with pytest.raises(tpd.DataError) as raised:
        wrapped.reraise()
    assert str(raised.value).splitlines()[-1] == "torchpose_data.core.errors.DataError: a\\nb"


def test_non_utf8_console_gets_backslash_escapes(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert run("export data.yaml 鼻\x1b flip_prob=0 num_workers=0 --format lmdb") == 0
    assert b"\\u9f3b\\x1b: 1 samples" in sys.stdout.buffer.getvalue()
