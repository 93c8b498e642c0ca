"""Race each dataset against a hand-tuned pipeline, both under torch's stock DataLoader."""

import multiprocessing
import tempfile
from functools import partial
from pathlib import Path

import baselines
from chart import render_bar_chart
from timing import (
    compare_rates,
    iterate_stock_loader,
    measure_first_epoch,
    measure_rate,
    use_one_thread,
)
from workloads import Workload, make_parser

import torchpose_data as tpd


def iterate_cases(data):
    """Name, baseline and a factory of our dataset. No baseline has a cache."""
    cpm, top_down = partial(data.open, tpd.CPMDataset), partial(data.open, tpd.TopDownDataset)
    heatmap = partial(tpd.HeatmapDataset, data.poses, **data.memory_settings)
    centernet = partial(tpd.CenterNetDataset, data.boxes, **data.memory_settings)
    pairs = {
        "Top-down": (baselines.TopDown(data.instances), top_down),
        "OpenPose": (baselines.CPMFromJpeg(data.records), cpm),
        "Heatmap": (baselines.Heatmap(data.poses), heatmap),
        "CenterNet": (baselines.CenterNet(data.boxes), centernet),
    }
    for name, (baseline, make_dataset) in pairs.items():
        yield f"{name}, JPEG", baseline, make_dataset
    lmdb = baselines.CPMFromLmdb(*data.baseline_lmdb)
    yield "OpenPose, LMDB", lmdb, partial(tpd.CPMLmdbDataset, data.lmdb)
    for name, (baseline, make_dataset) in pairs.items():
        yield (
            f"{name}, cache_dir",
            baseline,
            partial(make_with_new_cache, make_dataset, data.directory),
        )
    for name, (baseline, make_dataset) in pairs.items():
        yield f"{name}, small dataset", baseline, partial(make_dataset, memory_limit_gb=None)


def make_with_new_cache(make_dataset, directory, **settings):
    return make_dataset(cache_dir=tempfile.mkdtemp(dir=directory), **settings)


def measure_later_epochs(dataset, workers):
    return measure_rate(iterate_stock_loader(dataset, workers), len(dataset) + 100, seconds=0.5)


def measure_case(baseline, make_dataset, counts):
    """The baseline's rate on one core; our ratios in the first epoch, and later by workers."""
    baseline_rate, _, first = compare_rates(
        *(partial(measure_first_epoch, factory) for factory in (lambda **_: baseline, make_dataset))
    )
    pair = baseline, make_dataset()
    later = {
        n: compare_rates(*(partial(measure_later_epochs, dataset, n) for dataset in pair))[2]
        for n in counts
    }
    return baseline_rate, first, later


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the later epochs in")
    options = parser.parse_args()
    ratios = {}
    use_one_thread()
    multiprocessing.set_start_method("fork")  # a baseline holds an open LMDB environment
    columns = "".join(f" later, {n} workers |" for n in options.workers)
    print(f"| pipeline | baseline/s | first epoch |{columns}")
    print("|---|" + "--:|" * (2 + len(options.workers)))
    with tempfile.TemporaryDirectory() as directory:
        for name, baseline, make_dataset in iterate_cases(
            Workload.from_options(Path(directory), options)
        ):
            baseline_rate, first, ratios[name] = measure_case(
                baseline, make_dataset, options.workers
            )
            measurements = " | ".join(f"{ratio:.2f}" for ratio in (first, *ratios[name].values()))
            print(f"| {name} | {baseline_rate:,.0f} | {measurements} |", flush=True)
    if options.chart:
        options.chart.write_text(render_bar_chart(ratios), encoding="utf-8")


if __name__ == "__main__":
    main()
