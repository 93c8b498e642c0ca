"""Memory and file descriptors of each process over a long run of many epochs. Needs Linux."""

import multiprocessing
import os
import tempfile
from pathlib import Path

from workloads import Workload, make_parser

import torchpose_data as tpd

DATASETS = {
    "indexed": lambda data: data.open(tpd.TopDownDataset),
    "memory": lambda data: data.open(tpd.TopDownDataset, memory_limit_gb=None),
    "cached": lambda data: data.open(tpd.CPMDataset, cache_dir=data.directory / "cache"),
    "lmdb": lambda data: tpd.CPMLmdbDataset(data.lmdb),
}


def format_usage(pid):
    """Excludes mapped files, whose pages belong to the page cache."""
    lines = (line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    kilobytes = sum(int(line[1]) for line in lines if line[0] in ("Pss_Anon:", "Pss_Shmem:"))
    return f"{kilobytes / 1024:.0f} MB, {len(os.listdir(f'/proc/{pid}/fd'))} descriptors"


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--dataset", choices=DATASETS, default="memory")
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        dataset = DATASETS[options.dataset](Workload.from_options(Path(directory), options))
        loader, count, reports = tpd.make_loader(dataset, 10, num_workers=options.workers), 0, 1
        while count < options.samples:
            for batch in loader:
                count += len(batch[0])
                if count >= reports * options.samples / 10:
                    pids = [os.getpid(), *sorted(p.pid for p in multiprocessing.active_children())]
                    print(f"| {count:,} | {' | '.join(map(format_usage, pids))} |", flush=True)
                    reports += 1


if __name__ == "__main__":
    main()
