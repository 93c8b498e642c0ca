"""Render the field descriptions of a settings model as the `Args:` section of a docstring."""

import inspect
import re
import textwrap
from typing import Any

from .model import get_parameters

_WRAPPER = textwrap.TextWrapper(96, " " * 4, " " * 8, break_on_hyphens=False)
_NEXT_SECTION = re.compile(r"^(?=(?:Returns|Attributes|Example):)", re.MULTILINE)


def describe_settings(model: Any) -> list[tuple[str, str, str]]:
    """Return each setting's name, default (empty if it is required) and description."""
    descriptions = {  # a model that only overrides a default inherits the description
        name: field.description
        for base in reversed(model.__mro__)
        for name, field in getattr(base, "__pydantic_fields__", {}).items()
        if field.description
    }
    return [
        (p.name, "" if p.default is p.empty else repr(p.default), descriptions.get(p.name, ""))
        for p in get_parameters(model)
    ]


def add_settings_to_docstring(docstring: str | None, model: Any) -> str:
    """Append the model's settings to the `Args:` section of `docstring`."""
    head, *tail = _NEXT_SECTION.split(inspect.cleandoc(docstring or ""), maxsplit=1)
    entries = [
        _WRAPPER.fill(f"{name}{default and f' (default {default})'}: {description}")
        for name, default, description in describe_settings(model)
    ]
    head = head.rstrip() + ("" if "\nArgs:" in head else "\n\nArgs:")
    return "\n".join([head, *entries, "", *tail]).strip()
