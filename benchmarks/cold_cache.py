"""An LMDB that is not in the page cache: speed, and bytes read from the disk. Needs Linux."""

import os
import resource
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import baselines
from timing import compare_rates, use_one_thread
from torch.utils.data import DataLoader
from workloads import Workload, make_parser

import torchpose_data as tpd
from torchpose_data.caffe.formats.datum import read_datum
from torchpose_data.caffe.formats.lmdb_reader import LmdbReader
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb


def evict_page_cache(database):
    with open(database / "data.mdb", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def get_bytes_read():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--records", type=int, default=1000)
    parser.add_argument("--directory", help="on the disk to measure; needs 2 MB for each record")
    options = parser.parse_args()
    use_one_thread()
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        data, database = Workload.from_options(Path(directory), options), Path(directory, "large")
        reader = LmdbReader(data.lmdb)
        values = list(islice(cycle(map(reader.get_value, range(len(reader)))), options.records))
        shapes, read_bytes = [read_datum(value)[1:3] for value in values], {}
        write_lmdb(database, values)
        tpd.CPMLmdbDataset(data.lmdb)[0]  # loads the kernels

        def measure_cold_epoch(name, make_dataset):
            evict_page_cache(database)
            before, start = get_bytes_read(), time.perf_counter()
            count = sum(len(batch[0]) for batch in DataLoader(make_dataset(), 10, shuffle=True))
            read_bytes[name] = (get_bytes_read() - before) / count
            return count / (time.perf_counter() - start)

        baseline_rate, our_rate, ratio = compare_rates(
            lambda: measure_cold_epoch("baseline", lambda: baselines.CPMFromLmdb(database, shapes)),
            lambda: measure_cold_epoch("ours", lambda: tpd.CPMLmdbDataset(database)),
        )
        print(f"a record is {sum(map(len, values)) / len(values) / 1e6:.2f} MB")
        for name, speed in (("baseline", baseline_rate), ("ours", our_rate)):
            print(f"{name}: {speed:,.0f} samples/s, {read_bytes[name] / 1e6:.2f} MB read a sample")
        print(f"ratio: {ratio:.2f}")


if __name__ == "__main__":
    main()
