"""The interpreter accepts code that the compiler rejects, so every kernel is also compiled."""

import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["75", "80", "90"])
def test_every_kernel_compiles(architecture, tmp_path):
    command = [sys.executable, "-m", "tests.support.compile_kernels", architecture, tmp_path]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert set(output.split()) == {
        "decode_cells", "convert_cells", "render_images", "draw_gaussians", "draw_segments",
    }  # fmt: skip
