"""Telling the buffers that training updates from those that a user sets, and keeping a bad batch from them."""

import torch
from torch import Tensor, nn

from lightning_lrsched._lightning.weights import measurable, read_if_on_cpu
from lightning_lrsched._restore.torch_private import buffer_table, lasting_buffers, local_shard

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_SMALL, _LARGE = 2**16, 2**22  # elements. Any small buffer is copied before each update, and a learnt one unless large
_SUMS = 3  # after each check, the buffers are summed up in so many updates, to see whether they change

Key = tuple[nn.Module, str]


class Buffers:
    """A buffer is learnt if it changes from update to update, as running statistics do. Any other is a setting.

    A single number also has to go both up and down, which a counter or a scheduled value does not.
    """

    def __init__(self) -> None:
        self._learnt: set[Key] = set()
        self._keys: list[Key] = []
        self._sums: list[dict[Key, Tensor]] = []
        self._copies: dict[Key, Tensor] = {}

    def is_learnt(self, module: nn.Module, name: str) -> bool:
        """Whether a rollback restores this buffer."""
        return name in _STATISTICS or (module, name) in self._learnt

    def _present(self) -> dict[Key, Tensor]:
        tables = ((key, buffer_table(key[0])) for key in self._keys)
        return {key: table[key[1]] for key, table in tables if key[1] in table and table[key[1]] is not None}

    def classify(self, modules: list[nn.Module]) -> None:
        """Read how the buffers changed in the first updates since the last call, and take in new buffers."""
        if len(self._sums) == _SUMS and (
            keys := [key for key in self._sums[0] if all(key in each for each in self._sums)]
        ):
            sums = torch.stack([each[key].cpu() for each in self._sums for key in keys]).view(_SUMS, -1)
            # -1 if a sum went up and down, 1 if it moved twice in one direction, and 0 if it stood still.
            turns = sums.diff(dim=0).nan_to_num(0.0).sign().prod(0).tolist()
            present = self._present()
            for key, turn in zip(keys, turns, strict=True):
                if turn < 0 or (turn > 0 and key in present and present[key].numel() > 1):
                    self._learnt.add(key)
        if len(self._sums) == _SUMS:
            self._sums = []
        self._keys = [(module, name) for module in modules for name in lasting_buffers(module)]

    def before_update(self) -> None:
        """Copy the buffers that a bad batch could spoil."""
        self._copies = {
            key: local_shard(buffer).detach().clone()
            for key, buffer in self._present().items()
            if not nn.parameter.is_lazy(buffer) and (buffer.is_floating_point() or self.is_learnt(*key))
            if buffer.layout == torch.strided and buffer.numel() <= (_LARGE if self.is_learnt(*key) else _SMALL)
        }

    def variance_change(self) -> Tensor | None:
        """Return the root of the largest change of a running variance in this update, which grows like the inputs."""
        present = self._present()
        keys = [key for key in self._copies if key[1] == "running_var" and key in present]
        pairs = [(local_shard(present[key]).data, self._copies[key]) for key in keys]
        pairs = [(now.flatten(), then.flatten()) for now, then in pairs if now.shape == then.shape and now.numel()]
        if not pairs or len({now.device for now, _ in pairs}) > 1:
            return None
        now, then = (torch.cat(parts).float() for parts in zip(*pairs, strict=True))
        return (now - then).abs().max().sqrt()

    def after_update(self, is_spike: Tensor, is_not_finite: Tensor) -> None:
        """Undo what a spike's batches did to the learnt buffers, and any NaN or infinity that they left elsewhere."""
        present, copies, self._copies = self._present(), self._copies, {}
        if read_if_on_cpu(is_spike | is_not_finite) is not False:
            for key in copies.keys() & present.keys():
                buffer, copy = local_shard(present[key]).data, copies[key]
                if (buffer.shape, buffer.dtype, buffer.device) == (copy.shape, copy.dtype, is_spike.device):
                    is_spoilt = is_not_finite & ~buffer.isfinite()
                    torch.where(is_spoilt | is_spike if self.is_learnt(*key) else is_spoilt, copy, buffer, out=buffer)
        if len(self._sums) < _SUMS:
            unknown = {key: each for key, each in present.items() if not self.is_learnt(*key)}
            counts = {key: each.float() for key, each in unknown.items() if each.dtype in (torch.int32, torch.int64)}
            self._sums.append(
                {key: each.sum().real.float() for key, each in measurable((unknown | counts).items()).items()}
            )
