"""What datasets return: named tuples of tensors, and a description of each tensor."""

from collections import namedtuple
from functools import wraps
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor

_SAMPLE_TYPES: dict[tuple[str, ...], Any] = {}  # by the names of their fields


class Field(NamedTuple):
    """One tensor of a sample, as a codec declares it. The loader provides the memory.

    Args:
        shape: its shape in one sample; a batch has one more axis in front.
        dtype: any NumPy type of number, or bool. Default: `np.float32`.
        may_halve: whether the loader's `dtype` and `channels_last` apply to it. Leave it off for
            values that half precision would corrupt, such as coordinates. Default: False.

    Example:
        >>> tpd.Field((17, 64, 48), may_halve=True).shape
        (17, 64, 48)
    """

    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32
    may_halve: bool = False


def declare_sample_type[TupleType: type[tuple[Any, ...]]](cls: TupleType) -> TupleType:
    """As a class decorator: make this named tuple the type of all samples with its fields."""
    # Hugging Face's default collator reads `vars(sample)`. Only a new class can be given that.
    extras = {"__dict__": property(_to_model_inputs), "__getstate__": lambda _: None}
    namespace = {**vars(cls), **extras, "__qualname__": cls.__qualname__}
    declared: Any = type(cls.__name__, (tuple,), namespace)
    _SAMPLE_TYPES[declared._fields] = declared
    return declared


def _to_model_inputs(sample: Any) -> dict[str, Tensor]:
    """The collator takes "label" for one number; "labels" is its name for any target."""
    return {"labels" if name == "label" else name: t for name, t in sample._asdict().items()}


def _preserve_precision[TupleType: type[tuple[Any, ...]]](cls: TupleType) -> TupleType:
    """As a class decorator: a batch of meta that is rebuilt in half precision stays exact.

    Lightning's `bf16-true` casts every float tensor of a batch, which would move decoded joints by
    pixels. It leaves the integer `index` as it is, so that tensor stores the exact values.
    """
    original_new = cls.__new__

    @wraps(original_new)
    def new(meta_class: Any, *args: Any, **keywords: Any) -> Any:
        meta = original_new(meta_class, *args, **keywords)
        if isinstance(index := meta[0], Tensor):
            original = chain(getattr(index, "_exact_meta", ()), repeat(None))
            meta = meta._make(map(_restore_exact, meta, original))
            vars(index)["_exact_meta"] = [v if _is_float(v) else None for v in meta]
        return meta

    cls.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]
    return cls


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _restore_exact(value: Any, original: Any) -> Any:
    """`original` if `value` is that tensor in half precision; else `value`."""
    if not (_is_float(value) and _is_float(original) and value.element_size() == 2):
        return value
    return original.to(value.device) if value.equal(original.to(value)) else value


def get_sample_type(names: tuple[str, ...]) -> Any:
    """The named tuple with these fields: the declared one, or else one generated for them."""
    if names not in _SAMPLE_TYPES:
        generated = namedtuple("Sample", names, module=__name__)  # type: ignore[misc]
        generated.__qualname__ = f"Sample[{','.join(names)}]"
        declare_sample_type(generated)
    return _SAMPLE_TYPES[names]


def is_sample(value: object) -> bool:
    """Whether `value` is a sample, or a batch, of one of our datasets."""
    return isinstance(value, tuple) and type(value) in _SAMPLE_TYPES.values()


if not TYPE_CHECKING:  # a type checker would resolve every misspelt import to this

    def __getattr__(name):
        """Pickle finds a class by its name, so a generated type's name suffices to recreate it."""
        if not name.startswith("Sample["):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return get_sample_type(tuple(name.removeprefix("Sample[").removesuffix("]").split(",")))


@declare_sample_type
class Sample(NamedTuple):
    """An input and its target. In a batch, each has one more axis in front.

    Args:
        data: (C, H, W) float32, the network's input.
        label: the target, which the dataset describes; most often (channels, h, w) float32.

    Example:
        >>> data, label = tpd.Sample(torch.zeros(3, 368, 368), torch.zeros(114, 46, 46))
    """

    data: Tensor
    label: Tensor


@declare_sample_type
class CenterNetSample(NamedTuple):
    """An input and CenterNet's targets, all float32. In a batch, each has one more axis in front.

    Args:
        data: (3, H, W), the network's input.
        centermap: (classes, h, w), a Gaussian of height 1 at each object's centre cell.
        xy_offset: (2, h, w), where in that cell the centre lies.
        wh: (2, h, w), the box's width and height.
        pts_offset: (2 x joints, h, w), where each joint lies, seen from that cell.
        mask: (1 + joints, h, w), 1 where there is a centre, then where each joint is labelled.

    Example:
        >>> tpd.CenterNetSample._fields[:2]
        ('data', 'centermap')
    """

    data: Tensor
    centermap: Tensor
    xy_offset: Tensor
    wh: Tensor
    pts_offset: Tensor
    mask: Tensor


@declare_sample_type
class InstanceSample(NamedTuple):
    """An input and M rows of instances, padded with 0. In a batch, each has one more axis in front.

    Args:
        data: (3, H, W), the network's input.
        boxes: (M, 4) float32 centre x and y, width and height, as fractions of the input.
        joints: (M, J, 3) float32 x and y as fractions, and COCO's v; all 0 if the joint is not
            labelled or out of view.
        classes: (M,) int64, from 0.
        valid: (M,) bool, false on padding.

    Example:
        >>> tpd.InstanceSample._fields[1:3]
        ('boxes', 'joints')
    """

    data: Tensor
    boxes: Tensor
    joints: Tensor
    classes: Tensor
    valid: Tensor


@_preserve_precision
class Meta(NamedTuple):
    """Where a sample came from; with `meta=True`, a dataset gives `(sample, meta)`.

    In a batch, each field has one entry a sample: a tensor of numbers, or a list of text.

    Args:
        index: the sample's index in its dataset.
        image_id: its image's id in the annotations, a number or text.
        matrix: (2, 3) float32, from the annotations' pixels to the input's.

    Example:
        >>> tpd.Meta(0, 785, torch.eye(2, 3)).image_id
        785
    """

    index: Any  # type: ignore[assignment]  # shadows tuple.index
    image_id: Any
    matrix: Tensor


@_preserve_precision
class InstanceMeta(NamedTuple):
    """`Meta` for a sample that shows one instance, as in top-down training.

    In a batch, each field has one entry a sample: a tensor of numbers, or a list of text.

    Args:
        index: the sample's index in its dataset.
        image_id: its image's id in the annotations, a number or text.
        matrix: (2, 3) float32, from the annotations' pixels to the input's.
        instance_id: the id of its annotation or box, a number or text.
        box_score: the detector's score for its box; 1 for an annotated one.

    Example:
        >>> tpd.InstanceMeta(0, 785, torch.eye(2, 3), 442619, 1.0).instance_id
        442619
    """

    index: Any  # type: ignore[assignment]
    image_id: Any
    matrix: Tensor
    instance_id: Any
    box_score: Any
