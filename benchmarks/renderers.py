"""The Triton renderer against the CPU renderer, from JPEGs with COCO's memory for each image.

    python benchmarks/renderers.py [--coco DIR] [--only host loader device training]

`host` needs no GPU. `device` needs torchvision, and `training` needs timm.
"""

import tempfile
import time
from functools import partial
from itertools import count, repeat
from pathlib import Path

import numpy as np
import torch
from timing import compare_rates, iterate_make_loader, use_one_thread
from torch import nn
from torch.utils._pytree import tree_leaves
from workloads import Workload, make_parser

import torchpose_data as tpd
from torchpose_data.loading.batching import Request, make_batch
from torchpose_data.loading.device_rendering import DeviceRenderer
from torchpose_data.loading.settings import LoaderSettings

BATCH_SIZE = 128
WORKER_COUNT = 2
STAGING = np.empty(2**29, np.uint8)  # larger than any tensor of a batch
ON_DEVICE = {"device": "cuda", "dtype": torch.bfloat16, "channels_last": True}
# The dataset, and its targets for the host's time and for the loader's rate.
RECIPES = {
    "top-down": (tpd.TopDownDataset, 5, 4),
    "OpenPose": (tpd.CPMDataset, 8, 6),
    "CenterNet": (tpd.CenterNetDataset, 8, 6),
}


def print_row(measure, rates, target):
    reference, actual, ratio = rates
    row = f"| {measure} | {reference:,.0f} | {actual:,.0f} | {ratio:.2f} | {target} |"
    print(row, flush=True)


def create_requests(dataset, first):
    return [
        Request(dataset, seed % len(dataset), seed) for seed in range(first, first + BATCH_SIZE)
    ]


def measure_host_rate(dataset, fetch, seeds):
    """Samples per CPU second: a worker's work, and one copy that stands for pinning the batch."""
    start = time.process_time()
    for leaf in tree_leaves(fetch(create_requests(dataset, next(seeds)))):
        if isinstance(leaf, torch.Tensor):
            STAGING[: leaf.nbytes] = leaf.numpy().reshape(-1).view(np.uint8)
    return BATCH_SIZE / (time.process_time() - start)


def measure_cuda_rate(batches, step=lambda batch: None, seconds=1.0):
    """Workers deliver in bursts, so this times whole rounds of WORKER_COUNT batches."""
    for _ in range(4 * WORKER_COUNT + 2):
        step(next(batches))
    torch.cuda.synchronize()
    start = time.perf_counter()
    batch_count = 0
    while time.perf_counter() - start < seconds or batch_count % WORKER_COUNT:
        step(next(batches))
        batch_count += 1
    torch.cuda.synchronize()
    return batch_count * BATCH_SIZE / (time.perf_counter() - start)


def measure_loader_rate(dataset, renderer, **options):
    batches = iterate_make_loader(dataset, WORKER_COUNT, BATCH_SIZE, renderer=renderer, **ON_DEVICE)
    return measure_cuda_rate(batches, **options)


def compare_host(workload):
    for name, (dataset_class, target, _) in RECIPES.items():
        dataset = workload.open(dataset_class)
        renderer = DeviceRenderer([dataset], LoaderSettings())
        measures = [
            partial(measure_host_rate, dataset, fetch, count(step=BATCH_SIZE))
            for fetch in (partial(make_batch, defer_normalization=True), renderer.pack_batch)
        ]
        compare_rates(*measures, rounds=1 + len(dataset) // BATCH_SIZE)  # builds the seek indexes
        print_row(f"{name}, one CPU second", compare_rates(*measures, rounds=5), target)


def compare_loader(workload):
    for name, (dataset_class, _, target) in RECIPES.items():
        measure = partial(measure_loader_rate, workload.open(dataset_class))
        rates = compare_rates(partial(measure, "cpu"), partial(measure, "triton"), rounds=1)
        print_row(f"{name}, two workers", rates, target)


def compare_device(workload):
    """Both start from bytes on the host. nvJPEG only decodes, but decodes whole images."""
    from torchvision.io import ImageReadMode, decode_jpeg

    dataset = workload.open(tpd.TopDownDataset)
    renderer = DeviceRenderer([dataset], LoaderSettings(**ON_DEVICE))
    packed = renderer.pack_batch(create_requests(dataset, 0))
    pinned = packed.buffer.pin_memory()
    paths = [workload.instances[i % len(workload.instances)][0] for i in range(BATCH_SIZE)]
    files = [torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths]

    def render(buffer):
        renderer.render_batch(packed._replace(buffer=buffer.cuda(non_blocking=True)))

    decode = partial(decode_jpeg, mode=ImageReadMode.RGB, device="cuda")
    rates = compare_rates(
        partial(measure_cuda_rate, repeat(files), decode),
        partial(measure_cuda_rate, repeat(pinned), render),
        rounds=1,
    )
    print_row("top-down on the device, against nvJPEG", rates, 2)


def build_training_step(name):
    """An AdamW step of a timm backbone with a transposed-convolution heatmap head."""
    import timm

    is_vit = name.startswith("vit")
    options = {"img_size": (256, 192)} if is_vit else {}
    backbone = timm.create_model(name, features_only=True, out_indices=(-1,), **options)
    head = nn.Sequential()
    for channels in [backbone.feature_info.channels()[-1], 256, 256][: 2 if is_vit else 3]:
        head.extend([nn.ConvTranspose2d(channels, 256, 4, 2, 1), nn.BatchNorm2d(256), nn.ReLU()])
    modules = nn.ModuleList([backbone, head.append(nn.Conv2d(256, 17, 1))])
    modules.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(modules.parameters(), fused=True)

    def step(batch):
        data, heatmaps, weights = batch
        with torch.autocast("cuda", torch.bfloat16):
            error = head(backbone(data)[0]) - heatmaps
        optimizer.zero_grad()
        (error.float().square().mean((2, 3)) * weights).mean().backward()
        optimizer.step()

    return step


def compare_training(workload):
    torch.backends.cudnn.benchmark = True
    dataset = workload.open(tpd.TopDownDataset)
    resident = next(iterate_make_loader(dataset, 0, BATCH_SIZE, renderer="triton", **ON_DEVICE))
    for name in ("resnet18", "vit_small_patch16_224"):
        step = build_training_step(name)
        rates = compare_rates(
            partial(measure_cuda_rate, repeat(resident), step),
            partial(measure_loader_rate, dataset, "triton", step=step),
        )
        print_row(f"{name}, against a resident batch", rates, 0.95)


COMPARISONS = {
    "host": compare_host,
    "loader": compare_loader,
    "device": compare_device,
    "training": compare_training,
}


def main():
    parser = make_parser(__doc__.splitlines()[0])
    default = list(COMPARISONS) if torch.cuda.is_available() else ["host"]
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=default)
    options = parser.parse_args()
    use_one_thread()
    print("| samples/s | reference | Triton | ratio | target |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        workload = Workload.from_options(Path(directory), options)
        for name in options.only:
            COMPARISONS[name](workload)


if __name__ == "__main__":
    main()
