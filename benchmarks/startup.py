"""Seconds to import, and then to the first batch, with kernels compiled and not."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import Workload, make_parser

PROGRAM = """
import sys, time
start = time.perf_counter()
import torch
with_torch = time.perf_counter()
import torchpose_data as tpd
imported = time.perf_counter()
kind, source, *images = sys.argv[1:]
dataset = getattr(tpd, kind)(source, **{"images": path for path in images})
next(iter(torch.utils.data.DataLoader(dataset, 10)))
print(with_torch - start, imported - with_torch, time.perf_counter() - imported)
"""


def measure_startup(arguments, kernel_cache):
    command = [sys.executable, "-c", PROGRAM, *map(str, arguments)]
    output = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": kernel_cache})
    return [float(word) for word in output.split()]


def main():
    options = make_parser(__doc__).parse_args()
    print("| dataset | `import torch` | our import | first batch, first run | later runs |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        data = Workload.from_options(Path(directory), options)
        for dataset_class, source, *images in (
            ("TopDownDataset", data.annotations, data.images),
            ("CPMDataset", data.annotations, data.images),
            ("CenterNetDataset", data.boxes),
        ):
            kernel_cache = os.path.join(directory, dataset_class)
            first, *later = (
                measure_startup([dataset_class, source, *images], kernel_cache) for _ in range(3)
            )
            *imports, warm = map(statistics.median, zip(*later, strict=True))
            measurements = (f"{value:.2f}" for value in (*imports, first[2], warm))
            print(f"| `{dataset_class}` | {' | '.join(measurements)} |", flush=True)


if __name__ == "__main__":
    main()
