"""Modules that have moved. Pickles and configs hold their old paths, so those still lead to the same classes."""

import sys
from importlib import import_module
from types import ModuleType

_MOVED = {
    "scheduling": "callbacks",
    "scheduling.callback": "callbacks.schedule",
    "scheduling.preview": "_reporting.preview",
    "scheduling.settings": "_core.settings",
    "schedules.timeline": "_core.settings",
    "range_test.callback": "callbacks.range_test",
    "range_test.courier": "_lightning.courier",
}

for _old, _new in _MOVED.items():
    _alias = sys.modules[f"{__package__}.{_old}"] = ModuleType(f"{__package__}.{_old}")
    _names = vars(import_module(f"{__package__}.{_new}"))
    vars(_alias).update({name: value for name, value in _names.items() if isinstance(value, type)})
    _parent, _, _name = _alias.__name__.rpartition(".")
    setattr(sys.modules[_parent], _name, _alias)
