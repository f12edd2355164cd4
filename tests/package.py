"""Lightning's names, from the package that `pytest --lightning=` has chosen."""

import os
from importlib import import_module

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]
NAME = os.environ.get("TESTED_LIGHTNING", PACKAGES[0])  # in the environment, so that other processes follow
pl = import_module(NAME)


def __getattr__(name):
    places = (
        ".",
        ".callbacks",
        ".loggers",
        ".plugins",
        ".strategies",
        ".utilities",
        ".utilities.model_helpers",
        ".cli",
    )
    for place in places if name[0] != "_" else ():
        if hasattr(module := import_module(place, NAME), name):
            return getattr(module, name)
    raise AttributeError(name)
