"""What people do in place of a range test, at a given cost in updates. Validation is free for them."""

import math

from .records import OTHER_BATCHES, cosine, final_loss, losses, recorded, trainable, validation_loss

_HALF_DECADES = range(-3, 4)


def grid_of_short_runs(task, seed, cost):
    """Seven rates, half a decade apart around the habitual one, each with the whole schedule."""
    rates = [task.habitual_lr * 10 ** (half / 2) for half in _HALF_DECADES]
    ends = {lr: final_loss(task, seed, lr, cost // len(rates), seed + OTHER_BATCHES) for lr in rates}
    return min((lr for lr in rates if ends[lr] is not None), key=ends.get, default=None)


def optuna_with_pruning(task, seed, cost):
    """TPE over the same three decades, and successive halving of trials that are a fifth of the cost if they finish."""
    import optuna

    length, left, habit = cost // 5, cost, task.habitual_lr

    def objective(trial):
        nonlocal left
        lr, model = trial.suggest_float("lr", habit / 10**1.5, habit * 10**1.5, log=True), task.build(seed)
        rates = [lr * share for share in cosine(length)][:left]
        steps = losses(task, model, task.optimizer(trainable(model), lr=lr), rates, seed + OTHER_BATCHES)
        made = 0
        for made, _ in enumerate(steps, 1):
            left -= 1
            if made % (length // 9) == 0:
                trial.report(validation_loss(task, model), made // (length // 9))
                if trial.should_prune():
                    raise optuna.TrialPruned
        if made < length or not math.isfinite(loss := validation_loss(task, model)):
            raise optuna.TrialPruned
        return loss

    def search():
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=seed), pruner=pruner)
        while left > 0:
            study.optimize(objective, n_trials=1)
        return study.best_params["lr"] if study.get_trials(states=[optuna.trial.TrialState.COMPLETE]) else None

    return recorded(("optuna", task.name, seed, cost), search)


def _full_run(task, seed, model, optimizer, rates, before_validation=lambda: None):
    *_, last = losses(task, model, optimizer, rates, seed)
    before_validation()
    final = validation_loss(task, model)
    return final if math.isfinite(last + final) else None


def schedule_free(task, seed):
    """The final loss of schedule-free AdamW at its default rate, in place of the task's optimizer."""
    from schedulefree import AdamWScheduleFree

    def run():
        model = task.build(seed)
        optimizer = AdamWScheduleFree(trainable(model), warmup_steps=task.updates // 20)
        optimizer.train()
        return _full_run(task, seed, model, optimizer, [optimizer.defaults["lr"]] * task.updates, optimizer.eval)

    return recorded(("schedulefree", task.name, seed), run)


def prodigy(task, seed):
    """The final loss of Prodigy with the task's schedule, in place of the task's optimizer."""
    from prodigyopt import Prodigy

    def run():
        model = task.build(seed)
        optimizer = Prodigy(trainable(model), safeguard_warmup=True)
        return _full_run(task, seed, model, optimizer, cosine(task.updates))

    return recorded(("prodigy", task.name, seed), run)
