"""LightningCLI, apart from the other names because importing it loads jsonargparse."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from lightning_lrsched._lightning.flavour import PACKAGES, name_in

__all__ = ["LightningArgumentParser", "LightningCLI", "expand_values", "on_top_of"]

if TYPE_CHECKING:
    from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
else:
    LightningArgumentParser = name_in(PACKAGES[0], "cli.LightningArgumentParser")
    LightningCLI = name_in(PACKAGES[0], "cli.LightningCLI")


def expand_values(parser: Any, key: str, expand: Callable[[Any], Any]) -> None:
    """Pass each value of one argument through `expand` before it is checked, whether a flag or a file has given it."""
    action = next(each for each in parser._actions if each.dest == key)
    action._check_type_ = partial(_check_expanded, action._check_type_, expand)


def _check_expanded(check: Callable[..., Any], expand: Callable[[Any], Any], value: Any, **options: Any) -> Any:
    return check(expand(value), **options)


@cache
def on_top_of(package: str, kind: type) -> Any:
    """A subclass of `LightningCLI` whose inherited methods are those of that package's."""
    base = name_in(package, "cli.LightningCLI")
    if issubclass(kind, base):
        return kind
    # A spawned process gets the CLI pickled, and could not find this class by its name.
    members = {"__module__": kind.__module__, "__reduce__": lambda cli: (_blank, (package, kind), vars(cli))}
    return type(kind.__name__, (kind, type(base.__name__, (base, LightningCLI), {})), members)


def _blank(package: str, kind: type) -> Any:
    return object.__new__(on_top_of(package, kind))
