"""Tolerances for comparing a sample with Caffe's."""

import cv2
import numpy as np

MIN_PSNR = {"caffe": 48, "fast": 36}  # dB
MAX_SHIFT = {"caffe": 0.03, "fast": 0.12}  # pixels
MAX_WEIGHT_ERROR = {"caffe": 0.002, "fast": 0.02}  # on average
MAX_MISMATCH_COUNT = 4  # a cell on the very edge of a limb or peak may round either way


def assert_same_pixels(actual, expected, resample):
    """Check the PSNR and the least-squares shift between (3, H, W) grey levels."""

    def smooth(image):
        planes = image.transpose(1, 2, 0).astype(np.float32)
        # One pass and two alias differently.
        return cv2.GaussianBlur(planes, (0, 0), 1.0) if resample == "fast" else planes

    assert actual.shape == expected.shape
    actual, expected = smooth(actual), smooth(expected)
    error = (actual - expected)[2:-2, 2:-2]
    assert 10 * np.log10(255**2 / max((error**2).mean(), 1e-9)) >= MIN_PSNR[resample]
    gradients = np.stack([np.gradient(expected, axis=a)[2:-2, 2:-2].ravel() for a in (0, 1)], 1)
    assert (
        np.hypot(*np.linalg.lstsq(gradients, error.ravel(), rcond=None)[0]) <= MAX_SHIFT[resample]
    )


def assert_same_cpm_sample(sample, pixels, label, resample):
    weights, targets = np.split(_compute_label_error(sample, label), 2)
    assert (targets > 1e-3).sum() <= MAX_MISMATCH_COUNT
    assert weights.mean() <= MAX_WEIGHT_ERROR[resample]
    assert_same_pixels(sample.data.numpy() * 256 + 128, pixels, resample)


def assert_same_heatmap_sample(sample, data, label, resample, scale=1):
    assert (_compute_label_error(sample, label) > 1e-4).sum() <= MAX_MISMATCH_COUNT
    assert_same_pixels(sample.data.numpy() / scale, data.astype(np.float32) / scale, resample)


def assert_same_single_person_sample(sample, expected, resample):
    data, mismatch_count = (
        sample.data.numpy(),
        (_compute_label_error(sample, expected["label"]) > 1e-3).sum(),
    )
    if "centre" in expected:
        data, mismatch_count = (
            data[:-1],
            mismatch_count + (~(np.abs(data[3] - expected["centre"]) <= 1e-3)).sum(),
        )
    assert mismatch_count <= MAX_MISMATCH_COUNT
    assert_same_pixels(data * 256 + 128, expected["pixels"], resample)


def _compute_label_error(sample, expected):
    data, label = (tensor.numpy() for tensor in sample)
    assert data.dtype == label.dtype == np.float32
    assert label.shape == expected.shape
    return np.nan_to_num(np.abs(label - expected), nan=1)
