"""Running nets in real Caffe. Its Python is slow to start, so one process runs many."""

import json
import os
import subprocess

import numpy as np

_FORWARD = """
import json, sys
import caffe, numpy as np
from caffe.proto.caffe_pb2 import BlobProto

def read_blob(path):
    with open(path, "rb") as file:
        return caffe.io.blobproto_to_array(BlobProto.FromString(file.read()))

for number, job in enumerate(json.load(sys.stdin)):
    if "files" in job:
        arrays = {str(i): read_blob(path) for i, path in enumerate(job["files"])}
    else:
        net = caffe.Net(job["net"], getattr(caffe, job["phase"]), stages=job["stages"])
        arrays = {}
        for step in range(job["steps"]):
            net.forward()
            for name, blob in net.blobs.items():
                if name in net.outputs:
                    arrays["%d %s" % (step, name)] = blob.data.copy()
        del net
    np.savez("%d.npz" % number, **arrays)
"""


def run(program, *arguments, **options):
    """Run one of Caffe's programs, and return its log."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    process = subprocess.run(
        [program, *map(str, arguments)],
        env=environment | {"OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=300,
        **options,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stderr


def make_net_job(prototxt, steps, phase="TEST", stages=()):
    """The job returns a list of {top: array}, one for each forward pass."""
    return {"net": str(prototxt), "steps": steps, "phase": phase, "stages": stages}


def make_blob_job(paths):
    """The job returns a list of arrays, one for each .binaryproto file."""
    return {"files": [str(path) for path in paths]}


def run_jobs(caffe_bin, jobs, directory):
    """The result of each of {name: job}, with `directory` as the working directory."""
    run(caffe_bin / "python", "-c", _FORWARD, input=json.dumps(list(jobs.values())), cwd=directory)
    return {
        name: _load_result(job, directory / f"{number}.npz")
        for number, (name, job) in enumerate(jobs.items())
    }


def _load_result(job, path):
    with np.load(path) as arrays:
        if "files" in job:
            return list(arrays.values())
        steps = [{} for _ in range(job["steps"])]
        for key, array in arrays.items():
            step, top = key.split()
            steps[int(step)][top] = array
    return steps
