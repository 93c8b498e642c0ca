"""The base of every class whose keyword arguments are a settings model."""

from typing import Any, ClassVar, Self

from .docs import add_settings_to_docstring
from .model import get_changed_keys, get_keys


class Configurable:
    """Stores its validated arguments as `settings`, and lists them in its docstring and repr."""

    settings_model: ClassVar[Any] = None
    settings: Any = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if vars(cls).get("settings_model"):
            cls.__doc__ = add_settings_to_docstring(cls.__doc__, cls.settings_model)

    def __repr__(self) -> str:
        keys = get_changed_keys(self.settings, get_keys(self.settings)) if self.settings else ()
        arguments = ", ".join(f"{key}={getattr(self.settings, key)!r}" for key in keys)
        return f"{type(self).__name__}({arguments})"

    @classmethod
    def from_settings(cls, settings: object, **overrides: Any) -> Self:
        """Construct from the fields of a larger model that `settings_model` also has."""
        keys = get_keys(cls.settings_model)
        return cls(**{k: value for k, value in vars(settings).items() if k in keys} | overrides)
