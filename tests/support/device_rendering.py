"""Renders plans with both renderers: on CUDA if there is a GPU, else in Triton's interpreter."""

import dataclasses

import numpy as np
import torch

from torchpose_data.core.affine import IDENTITY
from torchpose_data.images.reader import ImageReader
from torchpose_data.images.settings import ImageSettings
from torchpose_data.rendering.cpu.renderer import render_batch
from torchpose_data.rendering.plan import BatchPlan, InputFormat, Layer
from torchpose_data.rendering.triton.packing import PlanPacker
from torchpose_data.rendering.triton.renderer import render_plan
from torchpose_data.samples import Field

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    from triton.runtime.interpreter import interpreter_builder

    # The overflow checks take a third of the interpreter's time, and only debug mode reads them.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    interpreter_builder.options = options
RAW_BGR = InputFormat("bgr", np.array([[0] * 3, [1] * 3], np.float32), is_8_bit=True)


def create_layer(path, matrix=IDENTITY, **options):
    size = ImageReader(ImageSettings()).open(str(path)).layout[:2]
    return Layer(str(path), size, None, None, matrix, **options)


def create_plan(layers, size, dtype=np.float32, fields=(), **changes):
    """`layers` has a list of layers for each sample."""
    plan = BatchPlan(
        fields={"data": Field((3, *size), dtype, may_halve=True), **dict(fields)},
        reader=ImageReader(ImageSettings()),
        input_format=RAW_BGR,
        layers=layers,
        pixel_transforms=[None] * len(layers),
        means=[None] * len(layers),
        targets=[],
    )
    return plan._replace(**changes)


def pack_plans(*plans):
    """The buffer starts as noise, so that a kernel that reads an unwritten byte fails."""
    rng = np.random.default_rng(0)
    packed, buffer = PlanPacker(lambda size: rng.integers(256, size=size, dtype=np.uint8)).pack(
        [*plans]
    )
    return packed, buffer[: packed.byte_count]


def render_packed(packed, buffer, dtype=None, channels_last=False):
    outputs, errors = render_plan(packed, torch.from_numpy(buffer).to(DEVICE), dtype, channels_last)
    outputs = {name: output.cpu() for name, output in outputs.items()}
    return outputs, [] if errors is None else errors.nonzero().ravel().tolist()


def render_on_cpu(*plans):
    parts = []
    for plan in plans:
        fields = plan.fields.items()
        parts.append({name: np.empty((len(plan.layers), *f.shape), f.dtype) for name, f in fields})
        render_batch(plan, parts[-1])
    return {name: torch.from_numpy(np.concatenate([p[name] for p in parts])) for name in parts[0]}


def assert_renderers_agree(*plans, pixel_tolerance=0.05):
    """Returns the packed plan, which shows the route that the images took."""
    packed, buffer = pack_plans(*plans)
    outputs, corrupt_boxes = render_packed(packed, buffer)
    assert corrupt_boxes == []
    for name, expected in render_on_cpu(*plans).items():
        tolerance = pixel_tolerance if name == "data" else 1e-5
        torch.testing.assert_close(outputs[name], expected, rtol=0, atol=tolerance)
    return packed
