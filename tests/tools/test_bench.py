"""`torchpose-data bench`."""

import multiprocessing
from types import SimpleNamespace

import pytest

import torchpose_data as tpd
from tests.support.format_conversion import run_command
from tests.support.synthetic import write_lines
from torchpose_data.tools import bench as tool


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A fake clock that advances one second per batch."""
    now = [0]
    original_iter = tpd.Loader.__iter__

    def iterate_and_advance_clock(loader):
        for batch in original_iter(loader):
            now[0] += 1
            yield batch

    monkeypatch.setattr(tpd.Loader, "__iter__", iterate_and_advance_clock)
    monkeypatch.setattr(tool, "time", SimpleNamespace(perf_counter=lambda: now[0]))


@pytest.fixture
def experiment(source_directory, tmp_path):
    return write_lines(
        tmp_path / "experiment.yaml",
        f"dataset: {{type: DatumLmdbDataset, source: '{source_directory}/datums', crop_size: 32}}",
        "train: {}",
        "val: {loader: {batch_size: 5}}",
        "loader: {batch_size: 16, num_workers: 3, drop_last: true}",
    )


def run_bench(*arguments):
    result = run_command("bench", *arguments)
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_default_worker_counts_include_the_configured_count(experiment, monkeypatch):
    monkeypatch.setattr(tool, "count_available_cores", lambda: 2)
    before = set(multiprocessing.active_children())
    rates = tool.measure_rates(tpd.load_experiment(experiment), None, None, 2)
    assert list(rates) == [(workers, 16, 1) for workers in (0, 1, 2, 3)]
    assert set(multiprocessing.active_children()) <= before


def test_command_prints_one_row_per_worker_count(experiment):
    assert run_bench(experiment, "--split", "val", "--workers", "0,1") == [
        "val: DatumLmdbDataset, in batches of 5",
        "workers samples/s first batch",
        "0 5 1.00 s",
        "1 5 1.00 s",
    ]


@pytest.mark.parametrize("source", ["records", "set.json", "poses.txt"])
def test_bare_source_has_default_batch_size_of_ten(source_directory, source):
    assert run_bench(source_directory / source, "--workers", 0)[-1] == "0 10 1.00 s"
    assert run_bench(source_directory / source, "batch_size=1", "--workers", 0)[-1] == "0 1 1.00 s"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workers", "two"], "--workers must .* got 'two'"),
        (["--workers", "0,-1"], "num_workers: found -1"),
        (["--seconds", "nan"], "seconds must .* got nan"),
        (["--split", "test"], "no split 'test'"),
    ],
)
def test_invalid_options_are_rejected(experiment, options, message):
    with pytest.raises(tpd.ConfigError, match=message):
        run_bench(experiment, *options)
