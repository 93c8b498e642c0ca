import multiprocessing
import os
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.synthetic import KINDS, open_dataset, write_sources

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure(config):
    if not torch.cuda.is_available():  # Triton reads this when it is imported
        os.environ["TRITON_INTERPRET"] = "1"
    # Some tests start more workers than a small machine has cores.
    config.addinivalue_line("filterwarnings", "ignore:This DataLoader will create")
    config.addinivalue_line("filterwarnings", "ignore:This process .* is multi-threaded")
    # Python 3.14's default start method would import torch in every worker.
    multiprocessing.set_forkserver_preload(["torchpose_data"])


@pytest.fixture(autouse=True)
def seed_torch():
    """Samples use torch's generator, so this makes each test independent of the test order."""
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """The same few samples in the format of each dataset."""
    return write_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(params=KINDS)
def open_any_dataset(request, source_directory):
    """A factory for each built-in dataset, whose keywords override the settings."""
    return partial(open_dataset, request.param, source_directory)


@pytest.fixture(scope="session")
def shared():
    """Third-party photographs and labels, which the project may not redistribute."""
    if not (SHARED / "coco").is_dir():
        pytest.skip("needs the COCO and mmpose samples in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def caffe_bin():
    """The directory with caffe, convert_imageset, compute_image_mean and pycaffe's python."""
    directory = Path(os.environ.get("CAFFE_PREFIX", ".caffe")).resolve() / "bin"
    if not (directory / "caffe").exists():
        pytest.skip("needs real Caffe: run .ci/install-caffe .caffe, or set CAFFE_PREFIX")
    return directory
