"""Exports in real Caffe: the blobs that it reads, and a net that learns from them."""

import re

import numpy as np
import pytest

from tests.support.export_cases import (
    BATCH,
    CASES,
    FORMATS,
    assert_blobs_equal,
    load_samples,
    make_experiment,
    stack_samples,
)
from tests.support.real_caffe import make_blob_job, make_net_job, run, run_jobs
from tests.support.synthetic import COUNT
from torchpose_data.caffe.export import export
from torchpose_data.caffe.formats.exports import hdf5
from torchpose_data.tools.demo import write_scenes
from torchpose_data.tools.factory import open_experiment

SAMPLES = 2 * COUNT + 3  # into a third epoch, and no multiple of the batch
STEPS = 8  # so that Caffe starts again
KINDS = {name: {"format": name} for name in FORMATS} | {"gzip": {"gzip": True}}
SPECIAL_NAMES = {"hdf5": "é\"'\\#}%s日\udcff", "lmdb": "a é\"'\\#\n} layer {\t日\udcff"}
FULL_IMAGES = {"dataset.phase": "test", "dataset.crop_size": 0, "batch_size": 1}


@pytest.fixture(scope="module")
def caffe_batches(caffe_bin, sources, tmp_path_factory):
    """The batches that Caffe read for each test, from an unrelated working directory."""
    directory, jobs = tmp_path_factory.mktemp("exports"), {}

    def add_job(name, case, out, overrides=(), **options):
        experiment = make_experiment(case, sources, **dict(overrides))
        export(experiment, out, samples=SAMPLES, show=False, **options)
        if options.get("format") == "binaryproto":
            jobs.update(
                {
                    (name, top): make_blob_job(sorted((out / top).iterdir()))
                    for top in CASES[case][1]
                }
            )
        else:
            jobs[name] = make_net_job(out / "data_layer.prototxt", STEPS)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hdf5, "FILE_BYTES", 200_000)  # several files, some of less than a batch
        for case in CASES:
            for kind, options in KINDS.items():
                add_job((case, kind), case, directory / f"{case}_{kind}", **options)
    for kind, name in SPECIAL_NAMES.items():
        add_job(("odd", kind), "coco", directory / name, format=kind)
        (directory / f"{kind}.prototxt").symlink_to(
            jobs["odd", kind]["net"]
        )  # pycaffe requires UTF-8
        jobs["odd", kind] = make_net_job(directory / f"{kind}.prototxt", STEPS)
    (directory / "a b").mkdir()
    (directory / "link").symlink_to("a b")
    add_job(("odd", "link"), "coco", directory / "link" / "out")
    add_job(("odd", "moved"), "coco", directory / "a b" / "here", caffe_path=directory / "there")
    (directory / "a b" / "here").rename(directory / "there")
    jobs["odd", "moved"] = make_net_job(directory / "there" / "data_layer.prototxt", STEPS)
    add_job("whole", "datum", directory / "whole", FULL_IMAGES, format="lmdb")
    return run_jobs(caffe_bin, jobs, tmp_path_factory.mktemp("elsewhere"))


def assert_read_cyclically(batches, experiment, tops, size=BATCH):
    samples = load_samples(experiment, tops, SAMPLES) * 2
    assert_blobs_equal(
        batches, [stack_samples(samples[n * size : (n + 1) * size]) for n in range(STEPS)]
    )


@pytest.mark.parametrize("kind", ["hdf5", "gzip", "lmdb"])
@pytest.mark.parametrize("case", CASES)
def test_caffe_layers_return_loader_samples(sources, caffe_batches, case, kind):
    tops = CASES[case][1]
    assert [(top, blob.shape[1:]) for top, blob in caffe_batches[case, kind][0].items()] == [
        *tops.items()
    ]
    assert_read_cyclically(caffe_batches[case, kind], make_experiment(case, sources), tops)


@pytest.mark.parametrize("case", CASES)
def test_pycaffe_reads_binaryproto_export(sources, caffe_batches, case):
    tops = CASES[case][1]
    samples = load_samples(make_experiment(case, sources), tops, SAMPLES)
    files = zip(*(caffe_batches[(case, "binaryproto"), top] for top in tops), strict=True)
    batches = [{top: np.float32(a) for top, a in zip(tops, row, strict=True)} for row in files]
    assert_blobs_equal(
        batches, [stack_samples(samples[n : n + BATCH]) for n in range(0, SAMPLES, BATCH)]
    )


@pytest.mark.parametrize("name", [*SPECIAL_NAMES, "link", "moved"])
def test_caffe_reads_paths_with_special_characters(sources, caffe_batches, name):
    assert_read_cyclically(
        caffe_batches["odd", name], make_experiment("coco", sources), CASES["coco"][1]
    )


def test_data_layer_reshapes_for_each_image(sources, caffe_batches):
    assert len({batch["data"].shape for batch in caffe_batches["whole"]}) == COUNT
    experiment = make_experiment("datum", sources, **FULL_IMAGES)
    assert_read_cyclically(caffe_batches["whole"], experiment, CASES["datum"][1], size=1)


BRANCH = """
layer { name: "X_guess" type: "Convolution" bottom: "features" top: "X_guess"
  convolution_param { num_output: N kernel_size: 1 weight_filler { type: "xavier" } } }
layer { name: "X_weighed" type: "Eltwise" bottom: "X_guess" bottom: "X_weight" top: "X_weighed"
  eltwise_param { operation: PROD } }
layer { name: "X_loss" type: "EuclideanLoss" bottom: "X_weighed" bottom: "X" top: "X_loss" }
"""
TRUNK = """
layer { name: "split" type: "Slice" bottom: "data" top: "image" top: "zeros"
  slice_param { slice_point: 3 } }
layer { name: "silence" type: "Silence" bottom: "zeros" }
layer { name: "slice" type: "Slice" bottom: "label"
  top: "vec_weight" top: "heat_weight" top: "vec" top: "heat"
  slice_param { slice_point: 38 slice_point: 57 slice_point: 95 } }
layer { name: "features" type: "Convolution" bottom: "image" top: "features"
  convolution_param { num_output: 32 kernel_size: 24 pad: 8 stride: 8
    weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "features" top: "features" }
"""
NET = TRUNK + "".join(
    BRANCH.replace("X", name).replace("N", count) for name, count in [("vec", "38"), ("heat", "19")]
)
SOLVER = """
net: "net.prototxt" type: "Adam" base_lr: 0.005 lr_policy: "fixed" momentum: 0.9 max_iter: 200
display: 1 random_seed: 1 snapshot_after_train: false solver_mode: CPU
"""


@pytest.mark.parametrize("kind", ["hdf5", "lmdb"])
@pytest.mark.slow
def test_caffe_training_reduces_loss(caffe_bin, tmp_path, kind):
    scenes = write_scenes(tmp_path, 10, size=(96, 96), people=1)
    settings = ["crop_size_x=96", "crop_size_y=96", "target_dist=0.25", "center_perterb_max=5"]
    experiment = open_experiment(scenes, [*settings, "batch_size=3", "num_workers=0"])
    out = export(experiment, tmp_path / "out", format=kind, samples=30, show=False).path
    (tmp_path / "net.prototxt").write_text((out / "data_layer.prototxt").read_text() + NET)
    (tmp_path / "solver.prototxt").write_text(SOLVER)
    log = run(caffe_bin / "caffe", "train", "--solver=solver.prototxt", cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"iters\), loss = (\S+)", log)]
    assert len(losses) == 200
    assert np.mean(losses[-10:]) < 0.6 * np.mean(losses[:10])  # the same thirty samples
