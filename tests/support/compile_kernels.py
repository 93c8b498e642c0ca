"""Compiles the renderer's kernels for a GPU, as real batches would specialize them.

Usage: python -m tests.support.compile_kernels ARCHITECTURE DIRECTORY, such as 90 for sm_90.
It needs no driver, and prints the name of each kernel that a batch would launch.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from PIL import Image
from triton.backends.compiler import GPUTarget

from tests.support.synthetic import open_dataset, write_sources
from torchpose_data.loading.batching import Request
from torchpose_data.loading.device_rendering import DeviceRenderer
from torchpose_data.loading.settings import LoaderSettings

CASES = [
    ("top_down", {}, LoaderSettings(dtype=torch.bfloat16, channels_last=True)),
    ("cpm", {"labels": "corrected", "color": "gray"}, LoaderSettings()),
    ("cpm_lmdb", {"labels": "caffe"}, LoaderSettings(dtype=torch.float16, channels_last=True)),
]


def compile_instead_of_launching(architecture):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_kernel(kernel, *arguments, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        assert compiled.asm["cubin"]
        print(compiled.name, flush=True)

    triton.JITFunction.run = compile_kernel


def main():
    compile_instead_of_launching(int(sys.argv[1]))
    directory = write_sources(Path(sys.argv[2]))
    for kind, changes, settings in CASES:
        dataset = open_dataset(kind, directory, **changes)
        renderer = DeviceRenderer([dataset], settings)
        renderer.render_batch(renderer.pack_batch([Request(dataset, 0, 0)]))
        for path in directory.glob("*.jpg"):  # 4:2:0 at first, then 4:4:4
            Image.open(path).save(path, subsampling=0)


if __name__ == "__main__":
    main()
