"""Keep the loggers' hyperparameters up to date when `apply` changes one of them."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

from lightning_lrsched._lightning.imports import Logger, MLFlowLogger, TensorBoardLogger, Trainer, from_package_of
from lightning_lrsched._patches import Patches
from lightning_lrsched._reporting import warn_on_failure
from lightning_lrsched._snapshot.walk import NeverSaved
from lightning_lrsched.range_test.hyperparameters import hparams_named_like_lr, write_numbers


@NeverSaved.register
class HparamsLog:
    """Intercepts each logger's `log_hyperparams`, until `patches` are undone.

    Lightning logs the hyperparameters before the range test runs, and TensorBoard and MLflow keep the first value that
    they get. So in a fit the calls wait until `release`, and are then made with the applied rates.

    Args:
        applied: Returns the hyperparameters that `apply` has changed so far, by their dotted names.
    """

    def __init__(self, patches: Patches, trainer: Trainer, applied: Callable[[], Mapping[str, float]]) -> None:
        self._trainer, self._applied = trainer, applied
        self._waiting: list[Callable[[], None]] | None = [] if trainer.state.fn == "fit" else None
        patches.callback(self.release)
        for logger in trainer.loggers if trainer.is_global_zero else ():
            patches.set(vars(logger), "log_hyperparams", partial(self._receive, logger, logger.log_hyperparams))

    def _receive(self, logger: Logger, log: Callable[..., None], params: Any = None, *args: Any, **kwargs: Any) -> None:
        call = partial(self._forward, logger, log, params, args, kwargs)
        if self._waiting is None:
            call()
        else:
            self._waiting.append(call)

    def release(self) -> None:
        """Make the calls that have waited. Later calls go through at once."""
        waiting, self._waiting = self._waiting or [], None
        for call in waiting:
            call()

    def log_changes(self) -> None:
        """Update the loggers that have their hyperparameters already, as after a test in mid-run."""
        trainer = self._trainer
        logs_hparams = trainer.lightning_module._log_hyperparams and getattr(trainer, "enable_autolog_hparams", True)
        if self._waiting is None and self._applied() and logs_hparams:
            hparams = self._trainer.lightning_module.hparams
            changed = {name: hparams[name] for name in {name.partition(".")[0] for name in self._applied()}}
            for logger in self._trainer.loggers:
                with warn_on_failure(f"the applied rate to {type(logger).__name__}"):
                    logger.log_hyperparams(changed)

    def _forward(
        self, logger: Logger, log: Callable[..., None], params: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        params = dict(params if isinstance(params, Mapping) else vars(params) if params else {})
        write_numbers(params, self._applied())
        log(self._for_mlflow(logger, params) if isinstance(logger, MLFlowLogger) else params, *args, **kwargs)
        # TensorBoard's logger writes this file only if it does not exist, and has written it while the calls waited.
        if isinstance(logger, TensorBoardLogger) and self._trainer.state.fn == "fit":
            with warn_on_failure(logger.NAME_HPARAMS_FILE):
                save = from_package_of(logger, "core.saving.save_hparams_to_yaml")
                save(os.path.join(logger.log_dir, logger.NAME_HPARAMS_FILE), logger.hparams)

    def _for_mlflow(self, logger: MLFlowLogger, params: dict[str, Any]) -> dict[str, Any]:
        """MLflow raises an error if a parameter changes, so a second value of `lr` is logged as `lr_applied`."""
        params = dict(from_package_of(logger, "loggers.mlflow._flatten_dict")(params))
        stored, applied = logger.experiment.get_run(logger.run_id).data.params, self._applied()
        for name in {*applied, *hparams_named_like_lr(self._trainer.lightning_module)}:
            key = name.replace(".", "/")
            if key not in params:  # it is inside an object, which MLflow stores as one text
                key = name.partition(".")[0]
            if key in params and stored.get(key, str(params[key])) != str(params[key]):
                value = params.pop(key)
                keys = (f"{key}_applied_{number}" if number > 1 else f"{key}_applied" for number in count(1))
                free = next(each for each in keys if stored.get(each, str(value)) == str(value))
                if name in applied:
                    params[free] = value
        return params
