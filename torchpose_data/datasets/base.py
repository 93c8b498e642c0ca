"""What all named datasets share: validated settings, a repr, the input format and replays."""

import copy
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from ..codecs.base import PixelFormat
from ..core.errors import ConfigError, suggest_name
from ..core.settings.configurable import Configurable
from ..core.settings.model import Numbers, get_keys
from ..core.settings.validation import build_settings
from ..loading.dataset import PlannedDataset
from ..rendering.plan import LUMA_WEIGHTS, InputFormat
from .augment.pipeline import Augment

_ATTRIBUTES = {"source", "crop", "codec", "skeleton", "labels", "num_classes", "num_parts"}


class BaseDataset[SampleType](Configurable, PlannedDataset[SampleType]):
    """A dataset with settings, which an experiment can name."""

    caffe_layer: ClassVar[str | None] = None  # the type of the layer that it replaces
    repr_settings: ClassVar[tuple[str, ...]] = ()  # in its repr

    def __setattr__(self, name: str, value: object) -> None:
        """Settings take effect when a dataset is made, so a later change would do nothing."""
        # A user's subclass may use any name.
        is_builtin = type(self).__module__.startswith("torchpose_data.")
        is_setting = name in getattr(self.settings, "__dict__", ()) and name not in _ATTRIBUTES
        if is_builtin and is_setting:
            raise ConfigError(
                f"{name}: cannot be changed on a dataset that is open; make a new one with "
                f"{name}={value!r:.80}"
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        keys = "phase", *self.repr_settings
        values = (f"{key}={getattr(self.settings, key)!r}" for key in keys)
        size = " x ".join(map(str, self.fields["data"].shape))
        samples = f"{len(self):,} samples of {size} from {self.source_name}"
        return f"<{type(self).__name__}: {samples}; {', '.join(values)}>"

    @property
    def source_name(self) -> str:
        return str(self.settings.source)

    def _set_input_format(
        self, recipe: PixelFormat, is_8_bit: bool, channel_count: int = 3
    ) -> None:
        """Set `painter` and `_augment`. The settings override the `recipe`'s format."""
        settings = self.settings
        color = settings.color or recipe.color
        if color == "gray" and channel_count == 3:
            channel_count = 1
            center = np.dot(LUMA_WEIGHTS, np.broadcast_to(recipe.center, 3))
            gain = 1 / np.dot(LUMA_WEIGHTS, 1 / np.broadcast_to(recipe.gain, 3))
            recipe = PixelFormat(color, [center], gain)
        if settings.data_dtype == "uint8" and not is_8_bit:
            raise ConfigError(
                'data_dtype: "uint8" cannot hold this `data`, which has float records or a plane '
                "with a Gaussian; remove it, or set put_gaussian=False for that plane"
            )
        if settings.data_dtype == "uint8":
            rows: Any = [[0] * channel_count, [1] * channel_count]
        elif settings.normalizes:
            mean = broadcast_channels("pixel_mean", settings.pixel_mean, 0, channel_count)
            std = broadcast_channels("pixel_std", settings.pixel_std, 1, channel_count)
            rows = [mean * 255, 1 / (std * 255)]
        else:
            step = -1 if color == "rgb" else 1
            rows = [np.broadcast_to(row, channel_count)[::step] for row in recipe[1:]]
        self.painter = InputFormat(color, np.array(rows, np.float32), is_8_bit)
        self._set_augment()

    def _set_augment(self) -> None:
        settings = self.settings
        channel_count = self.painter.normalization.shape[1]
        is_augmented = settings.augment is not None and settings.phase == "train"
        self._augment = Augment(settings.augment) if is_augmented else None
        needs_color = settings.color in ("rgb", "bgr") or (self._augment and channel_count != 1)
        if needs_color and channel_count != 3:
            key = "color" if settings.color else "augment"
            raise ConfigError(
                f"{key} does not apply to images of {channel_count} channels; remove it"
            )

    def _get_augmentation_keys(self) -> list[str]:
        """The settings that a loader's `schedule` may change."""
        return ["augment"]

    def _replace_augmentation(self, changes: dict[str, Any]) -> Self:
        allowed = self._get_augmentation_keys()
        for key in (key for key in changes if key not in allowed):
            raise ConfigError(
                f"{key} is not an augmentation setting of {type(self).__name__}, and a schedule "
                f"cannot change shapes, length or decoding; choose from {', '.join(allowed)}"
            )
        dataset = copy.copy(self)
        values = vars(self.settings) | changes
        keywords = {key: values[key] for key in get_keys(self.settings)}
        dataset.settings = build_settings(type(self.settings), **keywords)
        dataset._set_augment()
        return dataset


def broadcast_channels(key: str, values: Numbers | None, default: float, count: int) -> np.ndarray:
    if values is not None and len(values) not in (1, count):
        raise ConfigError(f"{key}: got {len(values)} numbers; give 1, or {count}: one a channel")
    return np.broadcast_to(np.array(default if values is None else values, float), count)


def apply_overrides[Params: tuple[Any, ...]](
    overrides: dict[str, Any] | None, defaults: Params
) -> Params:
    """`defaults` with the draws in `overrides`, validated."""
    if not overrides:
        return defaults
    draws = defaults._asdict()  # type: ignore[attr-defined]
    for key in overrides.keys() - draws.keys():
        raise ConfigError(f"{key}: no such draw; {suggest_name(key, draws)}")
    try:
        validated: Any = TypeAdapter(type(defaults)).validate_python(draws | overrides)
        values = [v for key, v in validated._asdict().items() if not key.endswith("partners")]
        numbers = [value for value in values if isinstance(value, int | float | tuple)]
        if (np.abs(np.hstack([0, *numbers], dtype=float)) <= 1e6).all():
            return validated
    except (ValidationError, OverflowError):
        pass
    raise ConfigError(f"cannot replay {overrides}; give finite values shaped like {defaults}")
