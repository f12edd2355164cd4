"""Temporary changes to other people's objects. Whoever makes one registers its undoing at once."""

from collections.abc import MutableMapping
from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    """Changes that are undone on the way out, whether or not a snapshot has reached their objects."""

    def set(self, table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        """Set an item, or with `vars(obj)` as the table an attribute."""
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """What a silenced method is replaced by."""
