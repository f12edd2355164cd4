"""Make temporary changes to objects that belong to Lightning, torch or the user."""

import re
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any


class Patches(ExitStack):
    """Each change is undone when the stack is closed."""

    def set(self, table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        """Set an item. To set an attribute, pass `vars(obj)` as the table."""
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value


@contextmanager
def ignore_warnings(pattern: str = "", category: type[Warning] = Warning) -> Iterator[None]:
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
    """Stand in for a silenced method."""
