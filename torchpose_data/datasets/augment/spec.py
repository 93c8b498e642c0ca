"""Between the `augment` setting, as objects or in its YAML form, and its steps."""

import copy
import inspect
import os
from collections.abc import Mapping
from functools import cache
from itertools import filterfalse
from typing import Annotated, Any

import cv2
from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from ...core.errors import ConfigError, suggest_name
from ...core.settings.model import get_changed_keys, get_keys
from ...storage.text.yaml_file import dump_yaml, parse_yaml
from .rules import MMPOSE_HINTS, is_albumentations_class, validate_transform_class
from .steps import STEP_CLASSES, ColorStep

_EXAMPLE = "[{ColorJitter: {p: 0.5}}, {OneOf: [Blur, GaussNoise]}]"
_PYTHON_ONLY = {"Lambda", "ReplayCompose", "BaseCompose"}
_PYTHON_ONLY |= {"BasicTransform", "DualTransform", "ImageOnlyTransform", "Transform3D"}
# albumentations validates the arguments of its transforms, but not those of OneOf and the like.
_GROUP_ARGUMENTS: dict[str, Any] = {
    "transforms": list,
    "p": Annotated[float, Field(ge=0, le=1)],
    "n": PositiveInt,
    "replace": bool,
    "channels": list[Annotated[int, Field(ge=0, le=2)]],
}


def import_albumentations() -> Any:
    """The library, without its check for updates, here and in the processes that we start."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations

    return albumentations


def build_steps(spec: Any) -> list[Any]:
    """The validated steps of `spec`, whose transforms share nothing with it."""
    steps = [_build_step(step) for step in _as_list(spec)]
    for transform in filter(is_transform, steps):
        transform.set_random_seed(0)  # never drawn from; equal specs then hold equal state
    return steps


def serialize_augment(spec: Any) -> list[Any] | None:
    """`spec` in its YAML form, as plain values. None if it is None or holds the user's own code."""
    if spec is None:
        return None
    build_steps(spec)
    try:
        return parse_yaml(dump_yaml(_serialize_value(_as_list(spec))), "augment")
    except ConfigError:
        return None


def _as_list(spec: Any) -> list[Any]:
    if _is_compose(spec) and spec.p == 1:
        return list(spec.transforms)
    return list(spec) if isinstance(spec, list | tuple) else [spec]


def _is_compose(value: Any) -> bool:
    cls = type(value)
    return is_albumentations_class(cls) and cls.__name__ in ("Compose", "ReplayCompose")


def is_transform(value: Any) -> bool:
    """Whether `value` is an albumentations transform. It does not import the library."""
    ancestors = filter(is_albumentations_class, type(value).__mro__)
    return any(cls.__name__ in ("BasicTransform", "BaseCompose") for cls in ancestors)


def _is_group(cls: type) -> bool:
    return issubclass(cls, import_albumentations().BaseCompose)


@cache
def _get_nameable_classes() -> dict[str, type]:
    """The classes that YAML may name."""
    library = import_albumentations()
    return {
        name: cls
        for name, cls in vars(library).items()
        if isinstance(cls, type)
        and issubclass(cls, library.BasicTransform | library.BaseCompose)
        and is_albumentations_class(cls)
        and name not in _PYTHON_ONLY
    }


def _get_argument_names(cls: Any) -> list[str]:
    """What YAML may set on a class."""
    names = list(inspect.signature(cls.__init__).parameters)[1:]
    return [name for name in names if name in _GROUP_ARGUMENTS] if _is_group(cls) else names


def _build_step(step: Any) -> Any:
    if is_transform(step):
        return _prepare_transform(_copy_transform(step))
    if isinstance(step, type):
        raise ConfigError(f"augment: got the class {step.__name__}; give {step.__name__}()")
    if isinstance(step, ColorStep) or callable(step):
        return step
    entry = {step: None} if isinstance(step, str) else step
    if isinstance(entry, Mapping) and entry:
        name, arguments = next(iter(entry.items()))
        mmpose_name = str(entry.get("type", name))
        if hint := MMPOSE_HINTS.get(mmpose_name):
            raise ConfigError(f"augment: {mmpose_name} is mmpose's; {hint}")
        if len(entry) == 1:
            return _build_named(name, arguments)
    raise ConfigError(
        f"augment: expected a transform, its name, or its name with the arguments indented below "
        f"it, as in {_EXAMPLE}; found {step!r:.200}"
    )


def _copy_transform(transform: Any) -> Any:
    try:
        return copy.deepcopy(transform)
    except TypeError as error:
        name = type(transform).__name__
        raise ConfigError(f"augment: {name} cannot be copied to workers: {error}") from error


def _build_named(name: Any, values: Any) -> Any:
    cls: Any = STEP_CLASSES.get(name) or _find_transform_class(name)
    if isinstance(values, list | tuple) and _is_group(cls):
        values = {"transforms": values}
    if not isinstance(values, Mapping | None):
        raise ConfigError(f"augment: write {name}'s arguments as {{p: 0.5}}, not {values!r:.200}")
    arguments = {str(key): value for key, value in (values or {}).items()}
    if name in STEP_CLASSES:
        return _construct_step(cls, arguments)
    _validate_argument_names(cls, arguments)
    if _is_group(cls):
        arguments = _validate_group_arguments(cls, arguments)
    elif hasattr(cls.__init__, "__signature__"):  # a validated one, which otherwise only warns
        arguments["strict"] = True
    return _prepare_transform(_construct_step(cls, arguments))


def _find_transform_class(name: Any) -> type:
    if name in _PYTHON_ONLY:
        raise ConfigError(f"augment: {name} cannot be named in YAML; build it in Python")
    if name not in (classes := _get_nameable_classes()):
        hint = suggest_name(name, [*STEP_CLASSES, *classes])
        raise ConfigError(f"augment: no transform {name!r:.80}; {hint}")
    validate_transform_class(classes[name])
    return classes[name]


def _validate_argument_names(cls: type, names: Any) -> None:
    known = _get_argument_names(cls)
    for name in names:
        if name not in known:
            problem = f"{cls.__name__} has no argument {name!r:.80}"
            raise ConfigError(f"augment: {problem}; {suggest_name(name, known)}")


def _construct_step(cls: Any, arguments: dict[str, Any]) -> Any:
    try:
        return cls(**arguments)
    except (ValueError, TypeError, ArithmeticError, LookupError) as error:
        raise ConfigError(f"augment: {cls.__name__}: {_format_reason(error)}") from error


def _validate_group_arguments(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    arguments = {}
    for name, value in values.items():
        try:
            arguments[name] = TypeAdapter(_GROUP_ARGUMENTS[name]).validate_python(value)
        except ValidationError as error:
            raise ConfigError(f"augment: {cls.__name__}: {name}: {_format_reason(error)}") from None
    steps = [_build_step(step) for step in arguments.get("transforms", [])]
    for step in filterfalse(is_transform, steps):
        name = getattr(step, "__name__", type(step).__name__)
        raise ConfigError(f"augment: {name} cannot be inside a group; list it at the top level")
    if cls.__name__ == "OneOrOther" and len(steps) != 2:
        raise ConfigError(f"augment: OneOrOther takes two transforms, found {len(steps)}")
    if cls.__name__ == "OneOf" and not any(step.p for step in steps):
        raise ConfigError("augment: OneOf needs transforms to choose from, with a p above 0")
    if not steps:
        raise ConfigError(f"augment: {cls.__name__} needs a list of transforms")
    return arguments | {"transforms": steps}


def _format_reason(error: BaseException) -> str:
    cause = error.__cause__ or error
    if not isinstance(cause, ValidationError):
        return f"{error!s:.300}"
    first = cause.errors()[0]
    location = "".join(f"{part}: " for part in first["loc"][:1])
    return f"{location}{first['msg']}, found {first['input']!r:.120}"


def _prepare_transform(transform: Any) -> Any:
    """Validate a private copy of a transform, and configure it to run on single images."""
    cls, library = type(transform), import_albumentations()
    validate_transform_class(cls)
    if _is_group(cls):
        transform.transforms = [_prepare_transform(child) for child in transform.transforms]
        if _is_compose(transform):  # it only adds bookkeeping for boxes and keypoints
            return library.Sequential(transform.transforms, p=transform.p)
        return transform
    _validate_argument_names(cls, transform.invalid_args)
    if missing := set(transform.targets_as_params) - {"image"}:
        problem = f"{cls.__name__} needs {', '.join(sorted(missing))}"
        raise ConfigError(f"augment: {problem}, but is given only the image")
    if isinstance(transform, library.Downscale):
        _use_nearest_exact(transform.interpolation_pair)
    return transform.set_deterministic(False)


def _use_nearest_exact(interpolations: dict[str, int]) -> None:
    """INTER_NEAREST takes each block's corner, shifting the image; EXACT takes its middle."""
    for direction, interpolation in interpolations.items():
        if interpolation == cv2.INTER_NEAREST:
            interpolations[direction] = cv2.INTER_NEAREST_EXACT


def _serialize_value(value: Any) -> Any:
    """`value` with each transform in it replaced by its name and arguments."""
    if isinstance(value, list | tuple):
        return [_serialize_value(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _serialize_value(item) for key, item in value.items()}
    cls = type(value)
    if isinstance(value, ColorStep):
        keys = get_changed_keys(value.settings, get_keys(value.settings))
        return {cls.__name__: {key: getattr(value.settings, key) for key in keys}}
    if not is_transform(value) or cls not in _get_nameable_classes().values():
        return value
    names = [name for name in _get_argument_names(cls) if hasattr(value, name)]
    return {cls.__name__: {name: _serialize_value(getattr(value, name)) for name in names}}
