"""Top-down samples per second from archives and a slow server, and the time to list archives."""

import asyncio
import multiprocessing
import re
import socket
import tarfile
import tempfile
import time
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path
from urllib.request import urlopen

from timing import (
    compare_rates,
    iterate_by_index,
    iterate_make_loader,
    measure_rate,
    use_one_thread,
)
from workloads import Workload, make_parser

import torchpose_data as tpd
from torchpose_data.storage.factory import open_location

LATENCY_SECONDS = 0.03
BATCH_SIZE = 32


class RangeProtocol(asyncio.Protocol):
    """Serves ranges from memory. A web framework would take a tenth of the measured CPU time."""

    def __init__(self, contents):
        self.contents = contents

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, request):
        data = self.contents.get(request.split()[1])
        status = b"200 OK"
        if data is None:
            status = b"404 Not Found"
            data = b""
        elif match := re.search(rb"Range: bytes=(\d+)-(\d+)", request):
            start, stop, size = int(match[1]), min(int(match[2]) + 1, len(data)), len(data)
            status = b"206 Partial\r\nContent-Range: bytes %d-%d/%d" % (start, stop - 1, size)
            data = data[start:stop]
        header = b'HTTP/1.1 %s\r\nETag: "1"\r\nContent-Length: %d\r\n\r\n' % (status, len(data))
        loop = asyncio.get_running_loop()
        loop.call_later(LATENCY_SECONDS, self.transport.writelines, [header, data])


def run_server(directory, listener):
    contents = {f"/{p.name}".encode(): memoryview(p.read_bytes()) for p in directory.iterdir()}
    loop = asyncio.new_event_loop()
    loop.run_until_complete(
        loop.create_server(partial(RangeProtocol, contents), sock=listener, backlog=512)
    )
    loop.run_forever()


class SequentialDownloads:
    """The baseline: downloads a sample's whole image, and then makes the sample locally."""

    def __init__(self, dataset, url):
        self.dataset = dataset
        self.url = url

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        name = Path(self.dataset.source.record(self.dataset.items[index, 0]).image).name
        with urlopen(f"{self.url}/{name}") as response:
            response.read()
        return self.dataset[index]


def measure_loader(dataset, workers, seconds):
    batches = iterate_make_loader(dataset, workers, BATCH_SIZE)
    return measure_rate(batches, len(dataset) + 4 * BATCH_SIZE, seconds)


def report_ratio(name, baseline, contestant, rounds):
    baseline_rate, rate, ratio = compare_rates(baseline, contestant, rounds)
    print(f"{name:28}{baseline_rate:12.0f}{rate:10.0f}{ratio:8.2f}", flush=True)


def measure_rates(directory, options):
    workload = Workload.from_options(directory, options)

    def open_dataset(images):
        # Each dataset has its own memory store, which a distinct limit selects.
        limit = workload.memory_settings["memory_limit_gb"] + next(offsets) * 1e-9
        return tpd.TopDownDataset(
            workload.annotations, images=images, crop_size=(256, 192), memory_limit_gb=limit
        )

    offsets = iter(range(0, 100, 10))
    files = open_dataset(workload.images)
    print(f"{'':28}{'baseline/s':>12}{'ours/s':>10}{'ratio':>8}")
    for suffix in (".zip", ".tar"):
        datasets = files, open_dataset(workload.write_archive(suffix))
        report_ratio(
            f"{suffix} / files", *(partial(measure_loader, x, 0, 0.4) for x in datasets), 7
        )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.Process(target=run_server, args=(workload.images, listener))
        server.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            downloads = iterate_by_index(SequentialDownloads(files, url))
            report_ratio(
                "HTTP, 2 workers / in turn",
                partial(measure_rate, downloads, 0),
                partial(measure_loader, open_dataset(url), 2, 2),
                5,
            )
        finally:
            server.kill()


def measure_listing(directory, member_count):
    header = tarfile.TarInfo()
    with (
        zipfile.ZipFile(directory / "many.zip", "w") as zip_file,
        open(directory / "many.tar", "wb") as tar_file,
    ):
        for index in range(member_count):
            header.name = f"train/{index:012}.jpg"
            zip_file.writestr(header.name, b"")
            tar_file.write(header.tobuf())
        tar_file.write(bytes(1024))
    for path in (directory / "many.zip", directory / "many.tar"):
        start = time.perf_counter()
        open_location(path)
        seconds = time.perf_counter() - start
        path.touch()  # so that it is listed again
        tracemalloc.start()
        open_location(path)
        retained, peak = (size / 1e6 for size in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        print(f"{path.name}: {seconds:.1f} s, {peak:.0f} MB at peak, {retained:.0f} MB retained")


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--members", type=int, help="time the listing of this many members instead")
    options = parser.parse_args()
    use_one_thread()
    multiprocessing.set_start_method("fork")
    with tempfile.TemporaryDirectory() as directory:
        if options.members:
            measure_listing(Path(directory), options.members)
        else:
            measure_rates(Path(directory), options)


if __name__ == "__main__":
    main()
