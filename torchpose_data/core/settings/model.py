"""Declare settings models: pydantic dataclasses whose fields have descriptions."""

import dataclasses
import os
from collections.abc import Container, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator

from ..errors import ConfigError
from ..limits import MAX_CROP_SIDE

_MODEL_CONFIG = ConfigDict(
    extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True
)


def setting(default: Any, description: str, *, positional: bool = False) -> Any:
    """Declare a field. Pydantic reads `metadata` as the arguments of its `Field`."""
    metadata = {"description": description}
    return dataclasses.field(default=default, kw_only=not positional, metadata=metadata)


def required(description: str, *, kw_only: bool) -> Any:
    """Declare a field with no default."""
    return dataclasses.field(kw_only=kw_only, metadata={"description": description})


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(required, dataclasses.field)
)
def settings_model[Model](cls: type[Model]) -> type[Model]:
    """Make `cls` a frozen dataclass that validates its values.

    The `__post_init__` of every base runs, so models can be combined; none calls `super()`.
    """
    model: Any = cls
    model._validator = vars(cls).get("__post_init__")
    model.__post_init__ = _run_validators
    model = pydantic.dataclasses.dataclass(model, frozen=True, kw_only=True, config=_MODEL_CONFIG)
    return model


def _run_validators(settings: object) -> None:
    for base in reversed(type(settings).__mro__):
        if validator := vars(base).get("_validator"):
            validator(settings)


def get_keys(model: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(model))


def get_parameters(model: Any) -> list[Parameter]:
    """Return the constructor's parameters. Pydantic defers its own signature to the first use."""
    return [
        Parameter(
            field.name,
            Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if field.default is dataclasses.MISSING else field.default,
        )
        for field in sorted(dataclasses.fields(model), key=lambda field: bool(field.kw_only))
    ]


def get_changed_keys(settings: Any, keys: Container[str]) -> list[str]:
    """Return the `keys` whose values differ from their defaults."""
    fields = (field for field in dataclasses.fields(settings) if field.name in keys)
    return [field.name for field in fields if getattr(settings, field.name) != field.default]


def set_derived(settings: object, **values: Any) -> None:
    """Set values derived from other settings, in `__post_init__`."""
    vars(settings).update(values)


def validate_order(settings: object, min_key: str, max_key: str) -> None:
    minimum, maximum = (getattr(settings, key) for key in (min_key, max_key))
    if None not in (minimum, maximum) and minimum > maximum:
        raise ConfigError(f"{min_key} must be <= {max_key}; got {minimum} and {maximum}")


def to_absolute_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ValueError("give a path")
    return Path(path).expanduser().absolute()  # so that a later chdir changes nothing


def _to_list(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, int | float) else value


def _to_pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


def to_square_side(value: Any) -> Any:
    """Convert (side, side) to side, for a crop that is always square."""
    is_square = isinstance(value, list | tuple) and len(value) == 2 and value[0] == value[1]
    return value[0] if is_square else value


FilePath = Annotated[str | Path, PlainValidator(to_absolute_path)]
Numbers = Annotated[
    Sequence[Annotated[float, Field(ge=-1e6, le=1e6)]],
    BeforeValidator(_to_list),
    AfterValidator(tuple),
]
Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(ge=1e-6, le=1e6)]
Degrees = Annotated[float, Field(ge=0, le=360)]
Side = Annotated[int, Field(ge=1, le=MAX_CROP_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_to_pair)]  # height, width; or one for both
