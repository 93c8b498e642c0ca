"""Build settings models from keyword arguments, and report their errors as ConfigError."""

import inspect
from collections.abc import Callable, Mapping, MutableSequence
from functools import wraps
from typing import Any, Concatenate, TypeVar

from pydantic import ValidationError

from ..errors import ConfigError, suggest_name
from ..limits import MAX_CONFIG_DEPTH
from .docs import add_settings_to_docstring
from .model import get_parameters

_MMPOSE_NAMES: dict[Any, tuple[str, str]] = {
    "image_size": ("crop_size", "as (height, width)"),
    "input_size": ("crop_size", "as (height, width)"),
    "bbox_file": ("boxes", "instead"),
    "ann_file": ("source", "instead"),
}
_TORCHVISION_KEYS = ("transform", "transforms")

# These belong to the decorator that `takes_settings` returns, which PEP 695 cannot express.
First = TypeVar("First")
Result = TypeVar("Result")


def build_settings[Model](model: Callable[..., Model], *args: Any, **keywords: Any) -> Model:
    """Instantiate a settings model, or raise one ConfigError that names each invalid key."""
    try:
        settings = model(*to_builtin_containers(list(args)), **to_builtin_containers(keywords))
    except ValidationError as error:
        keys = [parameter.name for parameter in get_parameters(model)]
        details = error.errors()[:20]  # a long list has one error per item
        raise ConfigError(*(_format_error(detail, keys) for detail in details)) from None
    for key, value in keywords.items():
        is_number = type(getattr(settings, key, None)) in (int, float, tuple)
        if isinstance(value, bool) and is_number and key != "gray":  # Caffe's flag is an integer
            raise ConfigError(f"{key}: found {value}; give a number")
    return settings


def to_builtin_containers(value: Any, depth: int = 0) -> Any:
    """Convert other libraries' mappings and lists, such as Hydra's, to dicts and lists."""
    if depth > MAX_CONFIG_DEPTH:
        raise ConfigError(f"settings are nested more than {MAX_CONFIG_DEPTH} deep, the limit")
    if isinstance(value, Mapping):
        return {key: to_builtin_containers(value[key], depth + 1) for key in value}
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return [to_builtin_containers(item, depth + 1) for item in value]
    return value


def takes_settings[**Keywords, Model](
    model: Callable[Keywords, Model],
) -> Callable[[Callable[[First, Model], Result]], Callable[Concatenate[First, Keywords], Result]]:
    """Wrap `function(first, settings)` so that it takes and documents the model's arguments."""

    def decorate(function: Callable[[First, Model], Result]) -> Any:
        first_parameter = next(iter(inspect.signature(function).parameters.values()))

        @wraps(function)
        def wrapper(*args: Any, **keywords: Any) -> Result:
            if not args and first_parameter.name not in keywords:
                raise TypeError(f"{function.__name__}() missing argument {first_parameter.name!r}")
            first_argument, *positional = args or [keywords.pop(first_parameter.name)]
            return function(first_argument, build_settings(model, *positional, **keywords))

        signature = inspect.Signature([first_parameter, *get_parameters(model)])
        vars(wrapper)["__signature__"] = signature
        wrapper.__doc__ = function.__doc__ and add_settings_to_docstring(function.__doc__, model)
        return wrapper

    return decorate


def _format_error(detail: Any, keys: list[str]) -> str:
    key = next(iter(detail["loc"]), None)
    key = keys[key] if isinstance(key, int) and key < len(keys) else key
    cause = str(detail.get("ctx", {}).get("error", detail["msg"]))
    match detail["type"]:
        case "unexpected_keyword_argument" if key in _TORCHVISION_KEYS and "augment" in keys:
            return f"{key}: no such setting; give an albumentations pipeline as `augment`"
        case "unexpected_keyword_argument" if _MMPOSE_NAMES.get(key, ("",))[0] in keys:
            return f"{key}: no such setting; give {' '.join(_MMPOSE_NAMES[key])}"
        case "unexpected_keyword_argument" if key in ("batch_size", "num_workers"):
            return f"{key}: no such setting; give it to the loader"
        case "unexpected_keyword_argument":
            return f"{key}: no such setting; {suggest_name(key, keys)}"
        case "unexpected_positional_argument":
            return f"found {detail['input']!r:.200} with no name; give settings as keywords"
        case "missing":
            return f"{key}: missing; it has no default"
        case "value_error" if isinstance(detail["ctx"]["error"], ConfigError):
            return cause if key is None or cause.startswith(key) else f"{key}: {cause}"
    return f"{key}: found {detail['input']!r:.200}; {cause[0].lower()}{cause[1:]}"
