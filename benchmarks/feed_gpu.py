"""Samples per second by worker count, and the fraction of time that the network is idle.

    python benchmarks/feed_gpu.py [--device cuda] [--workers 0 2 4 8] [--width 64] [--coco DIR]

The network has the layers of OpenPose's VGG-19 front and first stage; `--width 64` is their real
size. Its idle fraction is 1 - (rate with loading) / (rate on one batch that stays on the device).
With `--device cpu` it competes with the workers for cores, which then counts as idle too.
"""

import tempfile
import time
from itertools import repeat
from pathlib import Path

import torch
from timing import iterate_make_loader, make_long_order, use_one_thread
from torch import nn
from workloads import Workload, make_parser

import torchpose_data as tpd

POOL = 0
WIDTHS = (1, 1, POOL, 2, 2, POOL, 4, 4, 4, 4, POOL, 8, 8, 4, 2, 2, 2, 2)


def make_network(width, outputs):
    layers, channels = [], 3
    for factor in WIDTHS:
        if factor == POOL:
            layers.append(nn.MaxPool2d(2))
        else:
            layers += [nn.Conv2d(channels, factor * width, 3, padding=1), nn.ReLU(inplace=True)]
            channels = factor * width
    head = [nn.Conv2d(channels, 8 * width, 1), nn.ReLU(), nn.Conv2d(8 * width, outputs, 1)]
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


def make_training_step(model, device):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step(data, label):
        weights, targets = label.chunk(2, dim=1)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = ((model(data) - targets) * weights).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def measure_rate(batches, step, device, seconds, warm_up):
    def get_time():
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    for _ in range(warm_up):
        step(*next(batches))
    start, count = get_time(), 0
    while time.perf_counter() - start < seconds:
        data, label = next(batches)
        step(data, label)
        count += len(data)
    return count / (get_time() - start)


def iterate_stock_on_device(dataset, workers, batch_size, device):
    """The usual way: float32 batches, pinned by DataLoader and copied on the main stream."""
    keywords = {"num_workers": workers, "pin_memory": device.type == "cuda"}
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, sampler=make_long_order(dataset), **keywords
    )
    for data, label in loader:
        data = data.to(device, non_blocking=True, memory_format=torch.channels_last)
        yield data, label.to(device, non_blocking=True)


def iterate_make_loader_on_device(dataset, workers, batch_size, device):
    return iterate_make_loader(dataset, workers, batch_size, device=device, channels_last=True)


def main():
    parser = make_parser(__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2, 4, 8])
    parser.add_argument("--batch-size", type=int, default=10)
    parser.add_argument("--width", type=int, default=64, help="channels of the first layer")
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    device, seconds = options.device, options.seconds
    use_one_thread()  # as under torchrun
    with tempfile.TemporaryDirectory() as directory:
        dataset = tpd.CPMLmdbDataset(Workload.from_options(Path(directory), options).lmdb)
        resident = next(iterate_make_loader_on_device(dataset, 0, options.batch_size, device))
        step = make_training_step(
            make_network(options.width, dataset.num_parts + 1).to(device), device
        )
        max_rate = measure_rate(repeat(resident), step, device, seconds, warm_up=5)
        print(f"The network alone: {max_rate:,.0f} samples/s on {device}\n")
        print("| loader | workers | loading only | training | idle |\n|---|--:|--:|--:|--:|")
        for workers in options.workers:
            for name, feed in (
                ("DataLoader", iterate_stock_on_device),
                ("make_loader", iterate_make_loader_on_device),
            ):
                batches = feed(dataset, workers, options.batch_size, device)
                loading = measure_rate(batches, lambda *_: None, device, seconds, 4 * workers + 4)
                training = measure_rate(batches, step, device, seconds, warm_up=2)
                idle = 1 - training / max_rate
                print(f"| {name} | {workers} | {loading:,.0f} | {training:,.0f} | {idle:.0%} |")
                del batches  # stops its workers


if __name__ == "__main__":
    main()
