"""The CPU warp against a float64 reference, for every memory layout."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

from tests.support.paths import ROOT
from torchpose_data.core.affine import IDENTITY, Affine, mirror, resize, rotate, shift
from torchpose_data.loading.buffers import allocate_array
from torchpose_data.rendering.cpu.rasterizers import broadcast_weights
from torchpose_data.rendering.cpu.warp import get_identity_normalization, warp
from torchpose_data.rendering.plan import HARD_EDGE

LAYOUTS = {
    "interleaved": lambda image: image,
    "planar": lambda image: image.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "window": lambda image: np.pad(image, ((1, 2), (3, 1), (0, 0)))[1:-2, 3:-1],
    "reversed": lambda image: image[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "float": lambda image: image.astype(np.float32),
}


def compute_reference_warp(image, matrix, size, fill):
    """Bilinear interpolation in float64 of the image with a border of `fill`."""
    bordered = np.pad(image.astype(float), ((1, 2), (1, 2), (0, 0)), constant_values=fill)
    positions = matrix.inverse().points(np.indices(size)[::-1].transpose(1, 2, 0)) + 1
    positions = positions.clip(0, np.add(image.shape[1::-1], 1))
    (x, y), (x_fraction, y_fraction) = positions.astype(int).T, (positions % 1).T[..., None]
    above = bordered[y, x] * (1 - x_fraction) + bordered[y, x + 1] * x_fraction
    below = bordered[y + 1, x] * (1 - x_fraction) + bordered[y + 1, x + 1] * x_fraction
    return (above * (1 - y_fraction) + below * y_fraction).T


def generate_case(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.choice([1, 2, 3, 17, 31, 32, 33, 70, 150], 2)
    image = rng.integers(0, 256, (height, width, rng.choice([3, 3, 3, 1, 4])), np.uint8)
    size = int(rng.choice([1, 5, 48])), int(rng.choice([1, 15, 16, 17, 47, 64]))
    scale, degrees = np.exp(rng.uniform(-2.5, 2.5)), rng.choice([0, 90, rng.uniform(-180, 180)])
    matrix = shift(-rng.uniform(-2, width + 1), -rng.uniform(-2, height + 1))
    matrix = matrix.then(resize(scale * rng.choice([-1, 1]), scale)).then(rotate(degrees, 0, 0))
    return image, matrix.then(shift(size[1] / 2, size[0] / 2)), size


def run_warp(image, matrix, size, fill=128, dtype=np.float32, **options):
    out = np.full((image.shape[2], *size), 77, dtype)
    warp(image, matrix, out, get_identity_normalization(len(out)), fill, **options)
    return out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_warp_is_bilinear_for_any_layout_size_and_matrix(layout):
    for seed in range(400):
        image, matrix, size = generate_case(seed)
        error = run_warp(LAYOUTS[layout](image), matrix, size) - compute_reference_warp(
            image, matrix, size, 128
        )
        assert np.abs(error).max() < 0.02, seed


def test_uint8_output_equals_rounded_float_output():
    for seed in range(200):
        case = generate_case(seed)
        assert np.abs(run_warp(*case, dtype=np.uint8) - run_warp(*case)).max() <= 0.5001, seed


def test_planar_and_interleaved_sources_are_bit_identical():
    image = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    for degrees in range(0, 360, 7):
        matrix = rotate(degrees, 40, 30).then(resize(1.3, 1.3))
        planar = run_warp(LAYOUTS["planar"](image), matrix, (64, 75))
        assert np.array_equal(planar, run_warp(image, matrix, (64, 75)))


def test_axis_aligned_kernels_are_bit_identical_to_general_kernel():
    for seed in range(600):
        (image, matrix, size), edge = generate_case(seed), [1, HARD_EDGE][seed % 2]
        scale = float(np.hypot(matrix.xx, matrix.xy))
        matrix = Affine(scale * (-1) ** (seed // 2), 0.0, matrix.x0, 0.0, scale, matrix.y0)
        matrix = shift(-(seed % 7), -(seed % 4)) if seed % 3 == 0 else matrix
        nearly_aligned = matrix._replace(xy=1e-200)
        actual, expected = (
            run_warp(image, m, size, sharpness=edge) for m in (matrix, nearly_aligned)
        )
        assert np.array_equal(actual, expected), seed


def test_reversed_interleaved_output_equals_planar_output():
    for seed in range(200):
        image, matrix, size = generate_case(seed)
        pixels = np.full((size[0], size[1] + 2, image.shape[2]), 77, np.uint8)
        out = pixels[:, 1:-1].transpose(2, 0, 1)[::-1]
        warp(image, matrix, out, get_identity_normalization(len(out)), 128)
        assert np.array_equal(out, run_warp(image, matrix, size, dtype=np.uint8))
        assert (pixels[:, [0, -1]] == 77).all()


def test_nontemporal_and_regular_stores_are_equal_and_in_bounds():
    image = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    batch = allocate_array((3, 3, 64, 64), np.dtype(np.float32), outgoing=False)
    batch.fill(-1)
    warp(image, rotate(30, 0, 0), batch[1], get_identity_normalization(3), 128)
    unaligned = np.full((3, 64, 66), -1, np.float32)
    warp(image, rotate(30, 0, 0), unaligned[..., 1:-1], get_identity_normalization(3), 128)
    assert np.array_equal(batch[1], unaligned[..., 1:-1])
    assert (batch[::2] == -1).all()
    assert (unaligned[..., ::65] == -1).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_integer_translation_is_exact(layout):
    image = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    normalization = np.array([[104.5, 117.25, 123], [0.017] * 3], np.float32)
    out = np.empty((3, 20, 37), np.float32)
    warp(LAYOUTS[layout](image), shift(-13, -20).then(mirror(36)), out, normalization, 0)
    assert np.array_equal(
        out.transpose(1, 2, 0), (image[20:, :12:-1] - normalization[0]) * normalization[1]
    )


def test_broadcast_weights_at_any_size_and_alignment():
    factors = np.float32([0.5, 1, 0, 3])
    for width in range(1, 40):
        memory = np.arange(12 * width + 40, dtype=np.float32)
        expected, inside = memory.copy(), slice(width, 13 * width)
        expected[inside] = np.outer(factors, memory[inside][: 3 * width]).ravel()
        maps = memory[inside].reshape(1, 4, 3, width)
        broadcast_weights(maps, maps[:, 0].copy(), factors[None])
        assert np.array_equal(memory, expected)


def test_hard_edge_matches_resize():
    image = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    out = run_warp(image, resize(2.5, 2.5).then(shift(4, 3)), (60, 90), 0, sharpness=HARD_EDGE)
    expected = np.zeros((60, 90, 3), np.float32)
    expected[3:53, 4:79] = cv2.resize(image.astype(np.float32), (75, 50))
    assert np.abs(out.transpose(1, 2, 0) - expected).max() < 0.01


@pytest.mark.parametrize("matrix", [shift(1e6, -1e6), Affine(1e-3, 0, 5e5, 0, 1e-3, 0), IDENTITY])
def test_image_outside_output_gives_fill(matrix):
    image = np.zeros((0 if matrix == IDENTITY else 40, 50, 3), np.uint8)
    assert (run_warp(image, matrix, (20, 32)) == 128).all()


GUARD_PAGE_PROGRAM = """
import ctypes, mmap, numpy as np
from tests.rendering.test_warp import compute_reference_warp, generate_case, run_warp

size, page = 2**17, mmap.PAGESIZE
memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
for guard in (memory[:page], memory[-page:]):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), page, 0) == 0
for seed in range(400):
    image, matrix, out_size = generate_case(seed)
    if seed % 9 == 0:
        matrix, out_size = type(matrix)(), image.shape[:2]
    for start in (page, page + size - image.size):
        view = memory[start : start + image.size]
        for source in (view.reshape(image.shape), view.reshape(image.shape[::-1]).T,
                       view.reshape(-1, *image.shape[:2]).transpose(1, 2, 0)):
            source[:] = image
            expected = compute_reference_warp(image, matrix, out_size, 128)
            error = run_warp(source, matrix, out_size) - expected
            assert np.abs(error).max() < 0.02, seed
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.slow
def test_generic_cpu_gives_equal_values_and_reads_in_bounds(tmp_path):
    variables = {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": tmp_path}
    subprocess.run(
        [sys.executable, "-c", GUARD_PAGE_PROGRAM],
        cwd=ROOT,
        env=os.environ | variables,
        check=True,
    )
