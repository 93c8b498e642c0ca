"""The public exception types, and escaping for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches


def escape_text(*lines: object) -> str:
    """Join `lines`, escaping the control characters within each as `repr` does.

    Names come from users' files, and must not clear a terminal or forge a line of a report.
    """
    return "\n".join(
        "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(line)) for line in lines
    )


class _UserError(ValueError):
    """Each argument is one line of the message."""

    def __str__(self) -> str:
        # DataLoader re-raises a worker's error with the full traceback as one argument.
        if len(self.args) == 1 and str(self.args[0]).startswith(f"Caught {type(self).__name__} "):
            return escape_text(*self.args[0].split("\n"))
        return escape_text(*self.args)


class DataError(_UserError):
    """An invalid file or record. The message gives the location, the cause and the remedy.

    Example:
        >>> tpd.CPMLmdbDataset("no_such_lmdb")
        Traceback (most recent call last):
        torchpose_data.core.errors.DataError: ...no_such_lmdb: No such file or directory; ...
    """


class ConfigError(_UserError):
    """A setting that is unknown, out of range or inconsistent with another.

    Example:
        >>> tpd.CPMLmdbDataset("demo/lmdb", strid=4)
        Traceback (most recent call last):
        torchpose_data.core.errors.ConfigError: strid: no such setting; did you mean 'stride'?
    """


def suggest_name(name: object, choices: Iterable[str]) -> str:
    """Return a hint for an unknown `name`: the closest choice, or else all of them."""
    choices = list(choices)
    nearest = get_close_matches(str(name)[:200], choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
