"""Open the pickles of releases 0.1 and 0.2, which name modules that have moved and private classes that are gone.

Those private classes load as plain records. `upgrade_callback` then reads a callback's arguments and state from them.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Record:
    def __init__(self, *args: Any) -> None:
        self.args = args


class _Tuple(tuple[Any, ...]):
    """Stands in for a named tuple."""

    def __new__(cls, *items: Any) -> "_Tuple":
        return super().__new__(cls, items)


# The names in each old module: a stand-in, or the module that has the name now.
_OLD_MODULES: dict[str, dict[str, Any]] = {
    "find": {"find_lr": "range_test.find_lr"},
    "scheduler": {"make_scheduler": "lr_schedule.make_scheduler"},
    "scheduling": {},
    "scheduling.callback": {"LRScheduleCallback": "lr_schedule.callback"},
    "scheduling.preview": {"Preview": "lr_schedule.preview"},
    "scheduling.settings": {"Settings": _Record},
    "schedules.timeline": {"Timing": _Record},
    "range_test.courier": {"Mailbox": _Record},
    "range_test.stages": dict.fromkeys(("Stage", "Trial"), "range_test.result"),
    "range_test.upkeep": dict.fromkeys(("Upkeep", "Upkeeps"), _Record),
    "callbacks": {},
    "callbacks.guard": {"LRGuardCallback": "guard.callback"},
    "callbacks.range_test": {"LRRangeTestCallback": "range_test.callback"},
    "callbacks.schedule": {"LRScheduleCallback": "lr_schedule.callback"},
    "callbacks.value": {"ValueScheduleCallback": "value_schedule.callback"},
    "_core": {},
    "_core.cooldown": {"Request": _Tuple},
    "_core.reach": {"Reach": _Record},
    "_core.settings": dict.fromkeys(("Settings", "Timing"), _Record),
    "_fit": {},
    "_fit.state": {"Remains": _Tuple},
    "_guard": {},
    "_guard.history": {"History": _Record},
    "_guard.record": {"Record": _Record, "Rollback": "guard.state"},
    "_guard.settings": {"Settings": _Record},
    "_lightning.courier": {"Mailbox": _Record},
    "_lightning.shelf": {"TrainerLink": _Record, "_Shelf": dict},
    "_reporting.preview": dict.fromkeys(("Preview", "ValuePreview"), "lr_schedule.preview"),
}
_OLD_ATTRIBUTES = {"optimizer_idx", "target", "state_key", "log", "log_dict"} | set(
    """_settings _monitor _prefix _state_key _fit _is_running _has_announced _loaded _previous_fit _stage _early_ticks
    _to_log _groups _count_tokens _cool_down_for _request _ended _link _results _module_rates _trainable _mailbox
    _epoch_has_started _has_told_of_a_miss _upkeeps _record _watch _checkpoints _takes_a_state
    _wants_a_new_baseline""".split()  # noqa: SIM905
)


def register_old_modules() -> None:
    for path, names in _OLD_MODULES.items():
        module = sys.modules[f"{__package__}.{path}"] = ModuleType(f"{__package__}.{path}")
        for name, found in names.items():
            setattr(
                module,
                name,
                getattr(import_module(f"{__package__}.{found}"), name) if isinstance(found, str) else found,
            )
        parent, _, child = module.__name__.rpartition(".")
        setattr(sys.modules[parent], child, module)


def upgrade_callback(class_name: str, old: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of an old callback to the present form of a pickle."""
    read = {"LRRangeTestCallback": _read_range_test, "LRGuardCallback": _read_guard}.get(class_name, _read_schedule)
    others = {name: value for name, value in old.items() if name not in _OLD_ATTRIBUTES}
    # A schedule that has run starts afresh under any Trainer but its own, and that Trainer has no id.
    return {"version": 1, "ids": (None, "unknown" if old.get("_link") else None), "attributes": others, **read(old)}


def _read_schedule(old: dict[str, Any]) -> dict[str, Any]:
    settings = dict(vars(old["_settings"]))
    timing, momentum_timing, factories = (settings.pop(name) for name in ("timing", "momentum_timing", "factories"))
    arguments = {**vars(timing), "optimizer_idx": old["optimizer_idx"], "count_tokens": old.get("_count_tokens")}
    state, lrs, momenta, _, value = old.get("_ended", (None, (), (), (), None))
    if "target" in old:
        arguments |= {"target": old["target"], "schedule": settings["schedule"]}
        del arguments["warmup_start"], arguments["warmup_shape"]
    else:
        arguments |= settings | {"monitor": old["_monitor"], "groups": old.get("_groups")}
        arguments |= {"schedule": None, "lr_scheduler": list(factories)} if factories else {}
        arguments |= {"cool_down_for": old["_cool_down_for"][0]} if old.get("_cool_down_for") else {}
        if not isinstance(settings["momentum"], (tuple, type(None))):
            arguments |= {"momentum_interval": momentum_timing.interval, "momentum_total": momentum_timing.total}
    return {
        "arguments": arguments,
        "state_dict": dict(old.get("_loaded") or state or {}),
        "last_values": {"lr": lrs, "momentum": momenta, "value": value},
        "cooldown_request": old.get("_request"),
    }


def _read_range_test(old: dict[str, Any]) -> dict[str, Any]:
    # `max_lr=10` and `trials=5` were the defaults, and meant what None means now.
    old_defaults = {"max_lr": 10, "trials": 5}
    arguments = {name: each for name, each in vars(old["_settings"]).items() if old_defaults.get(name, ...) != each}
    changes = {index: each.args for index, each in old["_upkeeps"].by_index.items()} if "_upkeeps" in old else {}
    applied = {index: {"built_at": built_at, "applied": lr} for index, (built_at, lr) in changes.items() if lr}
    results = [result.to_json() for result in old["_results"]]
    state = {"version": 3, "results": results, "module_rates": old["_module_rates"], "applied": applied}
    return {"arguments": arguments, "state_dict": state}


def _read_guard(old: dict[str, Any]) -> dict[str, Any]:
    arguments, record = dict(vars(old["_settings"])), old["_record"]
    arguments["optimizer_idx"] = arguments.pop("reach").optimizer_idx
    history = vars(record.history) | {"rows": record.history.rows.tolist()}
    state = vars(record) | {"version": 1, "history": history, "rollbacks": list(map(vars, record.rollbacks))}
    return {"arguments": arguments, "state_dict": state}
