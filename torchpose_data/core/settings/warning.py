"""Warnings about settings or data, attributed to the user's calling line."""

import os
import warnings
from pathlib import Path

from ..errors import escape_text

_PACKAGE_PREFIX = f"{Path(__file__).parents[2]}{os.sep}"


def warn(message: str) -> None:
    warnings.warn(escape_text(message), skip_file_prefixes=(_PACKAGE_PREFIX,))
