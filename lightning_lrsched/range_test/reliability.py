"""Decide whether a suggestion is reliable, and say why it is not and what would settle that."""

import math

from torch.optim import Rprop

from lightning_lrsched.range_test.result import Trial
from lightning_lrsched.range_test.runner import Runner
from lightning_lrsched.range_test.search import SearchContext, Suggestion
from lightning_lrsched.range_test.settings import Settings, check_monitor_mode
from lightning_lrsched.range_test.trials import TrialRunner

_CLEARLY_HIGHER = 1.5  # as a factor: nearly the quarter decade between two trials
_FAR_LONGER = 20  # times the length of the trials
_CLEARLY_MORE = 2  # times the cost or the length so far
_USEFUL_BUDGET = 750  # in updates; a smaller budget buys no better answer

_RPROP = "Rprop reads the rate at its first update only, so the sweep says nothing of it. Keep its default."
TOO_LITTLE_TIME = (
    "The range test has no suggestion: it takes at most a fifth of `max_time`, which is too little for it. Give it a"
    " `budget`, or find the rate in a run of its own, with `stop_after=True`."
)
_COLLAPSE = (
    "The loss goes on falling at rates far above those at which the model learns. That happens when a self-supervised"
    " net collapses, or when units die on unscaled targets. If the targets are unscaled, standardize them. Otherwise"
    " judge the trials by a score: `budget='100%', monitor='val_acc', monitor_mode='max'`."
)


def assess_reliability(
    runner: Runner, trials: TrialRunner, context: SearchContext, auto: Suggestion | None, lr: float
) -> tuple[str | None, bool]:
    """Return the warning for the suggested `lr`, and whether `lr` is still good evidence against the configured rate.

    Args:
        auto: The suggestion of `method="auto"`. `lr` differs from it if `method` names another rule.
    """
    settings, cost = runner.settings, runner.budget.cost
    feedback = runner.ranks.first_value(runner.feedback.explain())
    if any(isinstance(optimizer, Rprop) for optimizer in runner.tested):
        return _RPROP, False
    reason = check_monitor_mode(settings) or _explain_budget_problem(runner, trials)
    if auto is not None:
        # A score that the user has named does measure progress, and the user's own rule is trusted.
        if not (callable(settings.method) or settings.monitor_mode == "max"):
            reason = reason or feedback or (_COLLAPSE if auto.unreliable_reason == "collapse" else None)
        reason = reason or explain_diverged_trials(trials) or _explain_weak_trials(auto, context, settings, cost)
    if reason:
        return reason, False
    # If the best trial was the outermost, the test knows nothing of a configured rate that lies further out.
    if auto is not None and auto.unbracketed_side:
        tried = [trial.lr for trial in _last_round(trials)]
        configured = context.configured_lr
        is_covered = configured <= max(tried) if auto.unbracketed_side > 0 else configured >= min(tried)
        return _explain_not_bracketed(auto, context, settings, cost), is_covered
    if context.sweep.never_rose and all(trial.lr < lr * _CLEARLY_HIGHER for trial in trials.done):
        warning = (
            f"The loss never turned upward, so `max_lr={settings.last_lr:g}` was too low and the best rate may be"
            " higher than the suggestion. Raise `max_lr`."
        )
        return warning, callable(settings.method) or context.configured_lr <= lr
    return None, True


def _last_round(trials: TrialRunner) -> list[Trial]:
    return trials.done[-trials.stages[-1].trials :] if trials.stages else []


def explain_silent_callbacks(names: list[str]) -> str:
    """Return the warning about callbacks that change the task. `names` is empty if only another rank saw them."""
    return (
        f"{', '.join(names) or 'A callback'} changes the batches or the gradients, and was silent during the range"
        f" test, so the test was of another task. Pass `with_callbacks={names or ['...']}` to test with it."
    )


def _share_of_run_to_suggest(run_length: int | None, cost: float) -> str | None:
    """Return the smallest usual share of the run that buys a better suggestion."""
    least = max(_CLEARLY_MORE * cost, _USEFUL_BUDGET)
    return next((f"`budget='{share}%'`" for share in (25, 100) if share * (run_length or 0) / 100 >= least), None)


def _budget_to_suggest(run_length: int | None, cost: float, settings: Settings) -> str:
    """Return the `budget=` argument that a warning recommends."""
    updates = math.ceil(max(2 * _CLEARLY_MORE * cost, _USEFUL_BUDGET) / 500) * 500
    budget = _share_of_run_to_suggest(run_length, _CLEARLY_MORE * cost) or f"`budget='{updates} steps'`"
    fixed = [f"`{name}`" for name in ("trials", "trial_steps") if getattr(settings, name)]
    return f"{budget} without {' and '.join(fixed)}" if fixed else budget


def _explain_budget_problem(runner: Runner, trials: TrialRunner) -> str | None:
    """Return a warning if a budget has bought no trials, or trials that had to repeat the batches of a stream."""
    settings, repeats_after = runner.settings, runner.sandbox.source.repeats_after
    if settings.budget is None or not settings.runs_trials:
        return None
    if not trials.done:
        cure = "Raise `budget`" if settings.is_default("val_batches") else "Raise `budget`, or lower `val_batches`"
        return (
            f"`budget={settings.budget!r}` ended before the first trial, so the suggestion rests on the sweep alone and"
            f" the best rate may lie on either side. {cure}."
        )
    batches = max(trial.updates for trial in trials.done) * runner.trainer.accumulate_grad_batches
    if repeats_after is not None and batches > repeats_after:
        return (
            f"The training loader is a stream that cannot be rewound, so the trials went round its first"
            f" {repeats_after} batches, and may have overfitted them. Give the test a `dataloader=` that can be read"
            " many times."
        )
    return None


def explain_diverged_trials(trials: TrialRunner) -> str | None:
    """Return a warning if every trial of the last round diverged. They all see the same batches."""
    last_round = _last_round(trials)
    if not last_round or any(math.isfinite(trial.loss) for trial in last_round):
        return None
    return (
        f"Every trial diverged, even at a rate of {min(trial.lr for trial in last_round):.2g}. If that rate is low, a"
        " batch is the cause: look for NaN in the data. The guard does not drop such a batch during a range test."
    )


def _explain_weak_trials(auto: Suggestion, context: SearchContext, settings: Settings, cost: float) -> str | None:
    """Return a warning if the trials cannot tell good rates from bad."""
    is_as_long = _CLEARLY_MORE * auto.updates > (context.run_length or math.inf)
    longer = f"Longer trials would settle it: {_budget_to_suggest(context.run_length, cost, settings)}."
    cure = "The run is hardly longer than the trials." if is_as_long else longer
    if auto.unreliable_reason == "no learning":
        return (
            f"The trials of {auto.updates} updates learnt nothing that tells good rates from bad, so the suggestion"
            f" is a guess. {cure}"
        )
    if auto.unreliable_reason == "unstable start":
        return (
            f"The trials of {auto.updates} updates were stable only at rates that hardly move the weights, as happens"
            f" at the start of fine-tuning. A full run often does best at a far higher rate, so the suggestion is a"
            f" guess. {cure}"
        )
    return None


def _explain_not_bracketed(auto: Suggestion, context: SearchContext, settings: Settings, cost: float) -> str:
    end, side, bound = ("lowest", "below", "min_lr") if auto.unbracketed_side < 0 else ("highest", "above", "max_lr")
    move = f"Lower `{bound}`." if auto.unbracketed_side < 0 else f"Raise `{bound}` past {context.highest_lr:g}."
    more = f"More trials would settle it: {_budget_to_suggest(context.run_length, cost, settings)}."
    return (
        f"The best trial had the {end} rate that was tried, so the best rate may lie {side} it."
        f" {move if auto.is_at_bound else more}"
    )


def budget_advice(auto: Suggestion, context: SearchContext, settings: Settings, cost: float) -> str | None:
    """Name a budget that may find a better rate. This is no warning: most runs are far longer than their trials."""
    if auto.updates and context.run_length is None:
        more = _budget_to_suggest(None, cost, settings)
        return f"The run's length is unknown. If it is far longer than the trials, {more} may find a better rate."
    budget = _share_of_run_to_suggest(context.run_length, cost)
    if not (auto.updates and budget and context.run_length and context.run_length > _FAR_LONGER * auto.updates):
        return None
    times = context.run_length / auto.updates
    return f"The run is {times:.0f} times as long as the trials, so {budget} may well find a better rate."
