"""The `augment` setting as a list of built-in steps, albumentations transforms and callables."""

import copy
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...core.errors import ConfigError
from ...core.rng import Rng, derive_seed
from ...loading.global_generators import preserve_global_generators, seed_global_generators
from ...rendering.cpu.warp import recolor_bytes
from ...rendering.plan import ROUND
from .spec import build_steps, import_albumentations, is_transform
from .steps import ColorStep, Row

PixelTransform = Callable[[np.ndarray], np.ndarray]


class Augment:
    """Changes to pixels that move no joint.

    Args:
        spec: a step or a list of steps, as objects or in the YAML form,
            `[HSVJitter, {OneOf: [Blur, GaussNoise]}]`. Transforms are copied, not changed.
    """

    def __init__(self, spec: Any) -> None:
        self._steps = build_steps(spec)
        # For each step that a renderer cannot apply: its probability, or None if that is unknown.
        self._probabilities = [
            _get_probability(step) for step in self._steps if not isinstance(step, ColorStep)
        ]
        self._idle: list[Any] = []  # a transform holds its draws, so each thread takes a copy

    def plan(self, seed: int, size: tuple[int, ...]) -> tuple[list[Row], PixelTransform | None]:
        """One sample's color steps or, if a step that needs the CPU fires, its pixel transform."""
        if self._probabilities and self._needs_pixels(int(seed)):
            return [], partial(self, seed=seed)
        rng = Rng(derive_seed(seed))
        steps = [step for step in self._steps if isinstance(step, ColorStep)]
        if not steps:  # albumentations' input is bytes, whether a transform fires or not
            return [(ROUND, 0, 0, 0, 0, 0)], None
        return [row for step in steps for row in _draw_rows(step, rng, size)], None

    def __call__(self, image: np.ndarray, seed: int) -> np.ndarray:
        """Augment (H, W, 3) RGB or (H, W, 1) grey uint8 pixels. May return `image` itself."""
        seed = int(seed)
        try:
            steps = self._idle.pop()
        except IndexError:
            steps = [copy.deepcopy(step) if is_transform(step) else step for step in self._steps]
        rng = Rng(derive_seed(seed))
        # One pair of generators for all: set_random_seed would give every transform the same draws.
        generators = np.random.default_rng(seed), random.Random(seed)
        try:
            for index, step in enumerate(steps):
                if not isinstance(step, ColorStep):
                    image = _apply_step(step, image, generators, derive_seed(seed, index))
                elif rows := _draw_rows(step, rng, image.shape[:2]):
                    image = recolor_bytes(image, np.array(rows, np.float32))
            return image
        finally:
            self._idle.append(steps)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle calls _create_empty before it reads the state, whose classes import the library.
        needs_library = any(map(is_transform, self._steps))
        return _create_empty, (needs_library,), vars(self) | {"_idle": []}

    def _needs_pixels(self, seed: int) -> bool:
        """Repeat albumentations' draws: a transform that does not fire consumes one number."""
        generator = random.Random(seed)
        return any(p is None or generator.random() < p for p in self._probabilities)


def _get_probability(step: Any) -> float | None:
    if not is_transform(step) or not 0 < step.p < 1:
        return None
    library = import_albumentations()
    cls = type(step)
    is_group = cls in (library.OneOf, library.SomeOf, library.Sequential)
    is_standard = all(
        getattr(cls, name, None) is getattr(library.BasicTransform, name)
        for name in ("__call__", "should_apply")
    )
    return float(step.p) if is_group or is_standard else None


def _draw_rows(step: ColorStep, rng: Rng, size: tuple[int, ...]) -> list[Row]:
    return step.draw_rows(rng, size) if rng.chance(step.settings.p) else []


def _create_empty(needs_library: bool) -> Augment:
    if needs_library:
        import_albumentations()
    return Augment.__new__(Augment)


def _apply_step(step: Any, image: np.ndarray, generators: tuple[Any, Any], seed: int) -> np.ndarray:
    try:
        return _run_step(step, image, generators, seed)
    except Exception as error:
        name = getattr(step, "__name__", type(step).__name__)
        reason = error
        for leaf in _iterate_leaves(copy.deepcopy(step)) if is_transform(step) else ():
            try:  # each alone, to name the transform at fault
                _run_step(leaf, image.copy(), generators, seed, force_apply=True)
            except Exception as leaf_error:
                name, reason = type(leaf).__name__, leaf_error
                break
        message = f"augment: {name} failed on a {image.dtype} {image.shape} image: {reason}"
        raise ConfigError(message) from error


def _run_step(
    step: Any, image: np.ndarray, generators: tuple[Any, Any], seed: int, force_apply: bool = False
) -> np.ndarray:
    if is_transform(step):
        step.set_random_state(*generators)
        result = step(image=image, force_apply=force_apply)["image"]
    else:
        with preserve_global_generators():
            seed_global_generators(seed)
            result = step(image)
    if not isinstance(result, np.ndarray):
        raise ConfigError(f"it gave a {type(result).__name__}, not an array")
    if result.ndim == 2:  # OpenCV drops a single channel's axis
        result = result[..., None]
    if result.shape != image.shape or result.dtype != np.uint8:
        raise ConfigError(
            f"it gave {result.dtype} {result.shape}, but must keep the shape and type "
            "(to normalise, set pixel_mean and pixel_std)"
        )
    return result


def _iterate_leaves(transform: Any) -> Iterator[Any]:
    if isinstance(transform, import_albumentations().BaseCompose):
        for child in transform.transforms:
            yield from _iterate_leaves(child)
    else:
        yield transform
