"""The built-in `augment` steps. Each draws the parameters that a renderer applies in its warp."""

from typing import Annotated, Any

from pydantic import Field

from ...core.errors import ConfigError
from ...core.rng import Rng
from ...core.settings.configurable import Configurable
from ...core.settings.model import Probability, setting, settings_model
from ...core.settings.validation import takes_settings
from ...crops.base import Fraction
from ...rendering.plan import ADJUST_HSV, ERASE, SCALE_LEVELS

Row = tuple[float, float, float, float, float, float]  # of `BatchPlan.color_steps`
Levels = Annotated[float, Field(ge=0, le=255)]
Factor = Annotated[float, Field(ge=0, le=100)]


@settings_model
class StepSettings:
    p: Probability = setting(1.0, "The probability of the step.")


class ColorStep(Configurable):
    """The base class of the built-in steps."""

    def draw_rows(self, rng: Rng, size: tuple[int, ...]) -> list[Row]:
        """The parameters for one input of (height, width)."""
        raise NotImplementedError


@settings_model
class HSVJitterSettings(StepSettings):
    hue: Annotated[float, Field(ge=0, le=0.5)] | None = setting(
        None, "The largest rotation of hue, as a fraction of a circle."
    )
    saturation_gain: Fraction | None = setting(None, "Multiplies saturation by 1 + u x this.")
    value_gain: Fraction | None = setting(None, "Multiplies value by 1 + u x this.")
    saturation_shift: Levels | None = setting(None, "Adds u x this to saturation, of 255 levels.")
    value_shift: Levels | None = setting(None, "Adds u x this to value, of 255 levels.")
    channel_prob: Probability = setting(1.0, "The probability for each of the three channels.")


class HSVJitter(ColorStep):
    """An `augment` step that changes hue, saturation and value; u is uniform from -1 to 1.

    With no amount given, it is Ultralytics': `hue=0.015`, `saturation_gain=0.7`, `value_gain=0.4`.
    Otherwise an omitted amount is 0. Exactly grey pixels stay grey.

    Example:
        >>> tpd.HSVJitter(hue=0.1, p=0.5)
        HSVJitter(p=0.5, hue=0.1)
    """

    settings_model = HSVJitterSettings

    @takes_settings(HSVJitterSettings)
    def __init__(self, settings: HSVJitterSettings) -> None:
        self.settings = settings
        gains = settings.saturation_gain, settings.value_gain
        amounts = settings.hue, *gains, settings.saturation_shift, settings.value_shift
        is_default = all(amount is None for amount in amounts)
        self._amounts = [0.015, 0.7, 0.4, 0, 0] if is_default else [a or 0 for a in amounts]

    def draw_rows(self, rng: Rng, size: tuple[int, ...]) -> list[Row]:
        hue, saturation_gain, value_gain, saturation_shift, value_shift = self._amounts
        h, s, v = (rng.uniform(-1, 1) * rng.chance(self.settings.channel_prob) for _ in range(3))
        if not (h or s or v):
            return []
        saturation = 1 + s * saturation_gain, s * saturation_shift / 255
        return [(ADJUST_HSV, h * hue, *saturation, 1 + v * value_gain, v * value_shift)]


@settings_model
class BrightnessContrastSettings(StepSettings):
    brightness: Levels | None = setting(None, "The most levels added or subtracted.")
    contrast: tuple[Factor, Factor] | None = setting(None, "The range of the factor after that.")

    def __post_init__(self) -> None:
        _validate_range("contrast", self.contrast)


class BrightnessContrast(ColorStep):
    """An `augment` step that adds a number to every pixel, and then multiplies it.

    With no amount given, it is mmpose's: `brightness=32`, `contrast=(0.5, 1.5)`. Otherwise an
    omitted amount changes nothing.

    Example:
        >>> tpd.BrightnessContrast(brightness=20)
        BrightnessContrast(brightness=20.0)
    """

    settings_model = BrightnessContrastSettings

    @takes_settings(BrightnessContrastSettings)
    def __init__(self, settings: BrightnessContrastSettings) -> None:
        self.settings = settings
        is_default = settings.brightness is None and settings.contrast is None
        self._brightness = 32 if is_default else settings.brightness or 0
        self._contrast = (0.5, 1.5) if is_default else settings.contrast or (1, 1)

    def draw_rows(self, rng: Rng, size: tuple[int, ...]) -> list[Row]:
        offset = rng.uniform(-self._brightness, self._brightness)
        return [(SCALE_LEVELS, offset, rng.uniform(*self._contrast), 0, 0, 0)]


@settings_model
class EraseSettings(StepSettings):
    count: Annotated[int, Field(ge=1, le=256)] = setting(1, "The number of rectangles.")
    size: tuple[Fraction, Fraction] = setting(
        (0.2, 0.4), "The range of each side, as a fraction of the input's side."
    )
    fill: Levels = setting(0.0, "The grey level of the rectangles.")

    def __post_init__(self) -> None:
        _validate_range("size", self.size)


class Erase(ColorStep):
    """An `augment` step that fills rectangles inside the input. Targets do not change.

    Example:
        >>> tpd.Erase(count=2)
        Erase(count=2)
    """

    settings_model = EraseSettings

    @takes_settings(EraseSettings)
    def __init__(self, settings: EraseSettings) -> None:
        self.settings = settings

    def draw_rows(self, rng: Rng, size: tuple[int, ...]) -> list[Row]:
        rows: list[Row] = []
        for _ in range(self.settings.count):
            height, width = (round(side * rng.uniform(*self.settings.size)) for side in size)
            left, top = rng.up_to(size[1] - width), rng.up_to(size[0] - height)
            rows.append((ERASE, left, top, left + width, top + height, self.settings.fill))
        return rows


def _validate_range(key: str, limits: Any) -> None:
    if limits and limits[0] > limits[1]:
        raise ConfigError(f"{key}: must be (low, high) with low <= high; got {limits}")


STEP_CLASSES = {cls.__name__: cls for cls in (HSVJitter, BrightnessContrast, Erase)}
