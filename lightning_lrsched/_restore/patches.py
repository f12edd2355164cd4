"""Temporary changes to other people's objects. Whoever makes one registers its undoing at once."""

import re
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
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


@contextmanager
def ignoring_warnings(pattern: str = "", category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore the warnings that match. `catch_warnings` would leave its filter in place if two threads overlapped."""
    filters: Any = warnings.filters
    entry = ("ignore", re.compile(pattern), category, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        if entry in filters:
            filters.remove(entry)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """What a silenced method is replaced by."""
