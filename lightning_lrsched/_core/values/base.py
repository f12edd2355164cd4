"""What every kind of value is."""

import difflib
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._core.targets import Target
from lightning_lrsched._core.timeline import Timeline
from lightning_lrsched._core.values.paths import MISSING, item_of, names_in, put


class Value(Target):
    """The curve's own value, after a warmup from 0.

    Attributes:
        prefix: What the paths of this kind start with.
        last: What it wrote last.
    """

    prefix = ""

    def __init__(self, path: str, module: nn.Module, optimizers: Sequence[Rates]) -> None:
        self.path, self._names = path, path.removeprefix(self.prefix).split(".")
        self._module, self._optimizers = module, optimizers
        self.last: float | None = None
        self._require_numbers()

    def _require_numbers(self) -> None:
        for root in self._roots():
            self._require_a_number(root)

    def has_new_places(self) -> bool:
        """Whether any were added or replaced since the last call."""
        return False

    @abstractmethod
    def _roots(self) -> Iterable[Any]:
        """What the path starts from. Found anew each time, because a run may replace any object on the way."""

    @override
    def write(self, timeline: Timeline) -> None:
        value = timeline.factor()
        for root in self._roots():
            put(root, self._names, value)
        self.last = value

    def overwritten_with(self) -> float | None:
        """Another writer's value. A tensor's is not read, as that would wait for its device."""
        others = (float(held) for held in self._held() if isinstance(held, Real) and held != self.last)
        return None if self.last is None else next(others, None)

    def _held(self) -> list[Any]:
        return [reduce(item_of, self._names, root) for root in self._roots()]

    def tensor_types(self) -> set[torch.dtype]:
        """Those of the tensors that it fills."""
        return {held.dtype for held in self._held() if isinstance(held, Tensor)}

    def _require_a_number(self, root: Any) -> None:
        holders = [root]
        for depth, name in enumerate(self._names):
            if (found := item_of(holders[-1], name)) is MISSING:
                raise self._unknown(depth, names_in(holders[-1]))
            holders.append(found)
        holder, held = holders[-2:]
        if isinstance(held, Tensor):
            if not held.is_floating_point():
                raise ValueError(
                    f"The target {self.path!r} is a tensor of {held.dtype}, which would round the curve's values."
                    " Make it a float tensor, as in `torch.tensor(0.0)`."
                )
        elif isinstance(held, (list, tuple)):
            raise ValueError(f"The target {self.path!r} is not a number but several. Name one: '{self.path}.0'.")
        elif isinstance(held, bool) or not isinstance(held, Real):
            raise ValueError(
                f"The target {self.path!r} is not a number but {type(held).__name__}. Name a float or a tensor, and"
                " give it some value before training starts."
            )
        elif isinstance(rule := getattr(type(holder), self._names[-1], None), property) and rule.fset is None:
            raise ValueError(f"The target {self.path!r} is a property with no setter. Name the value that it reads.")
        elif hasattr(holder, "_fields") or getattr(getattr(holder, "__dataclass_params__", None), "frozen", False):
            raise ValueError(f"The target {self.path!r} is a field that cannot be set. Keep it in the module itself.")

    def _unknown(self, depth: int, names: Collection[str]) -> ValueError:
        start = self.path.removesuffix(".".join(self._names[depth:]))
        # The rest of the path is kept only where the mistake is a slip in one name.
        slips = difflib.get_close_matches(self._names[depth], set(names), 1, cutoff=0.75)
        near = [".".join([f"{start}{name}", *self._names[depth + 1 :]]) for name in slips]
        near += [f"{start}{name}" for name in names]
        nearest = difflib.get_close_matches(self.path, near + self._other_paths(), 1, cutoff=0)
        exact = [path for path in self._other_paths() if path.endswith(f".{self._names[-1]}")]
        exact = exact or [f"{start}{name}" for name in self._names[depth + 1 :] if name in names]
        hint = f" The nearest one is {(near[:1] if slips else exact or nearest)[0]!r}." if nearest else ""
        return ValueError(f"The target {self.path!r} does not exist.{hint}")

    def _other_paths(self) -> list[str]:
        """Numbers elsewhere that may have been meant."""
        return []
