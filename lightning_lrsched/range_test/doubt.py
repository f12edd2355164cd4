"""What casts doubt on a suggestion, each in one line that says what would settle it."""

import math
import re

from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.suggest.answer import Answer, Scope

_FAR_LONGER = 20  # times the trials
_LARGE_ALLOWANCE = 0.75  # decades
_CLEARLY_MORE, _USEFUL_BUDGET = 2, 750  # times the cost so far, and updates: less buys no better answer
_SCORES = re.compile(
    r"acc|accuracy|top\d|f1|auc|auroc|m?ap|m?iou|precision|recall|bleu|rouge\w*|psnr|ssim|r2|reward|spearman|pearson"
)
_COSTS = re.compile(r"loss|err|error|nll|mse|rmse|mae|perplexity|ppl|wer|cer|neg|negative|minus")


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+\d?", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())


def names_a_score(name: str) -> bool:
    """Whether a higher value is better, by the sound of it."""
    return any(map(_SCORES.fullmatch, _words(name))) and not any(map(_COSTS.fullmatch, _words(name)))


def of_the_direction(settings: Settings) -> str | None:
    """If the monitor's name says that `monitor_mode` is the wrong way round."""
    words = _words(settings.monitor or "")
    is_cost, is_score = (any(map(kind.fullmatch, words)) for kind in (_COSTS, _SCORES))
    if settings.monitor_mode == "min" and names_a_score(settings.monitor or ""):
        return f"`monitor={settings.monitor!r}` is read as a loss. If higher is better, set `monitor_mode='max'`."
    if settings.monitor_mode == "max" and is_cost and not is_score and not {"neg", "negative", "minus"} & set(words):
        return f"`monitor={settings.monitor!r}` is read as a score. If lower is better, set `monitor_mode='min'`."
    return None


def _larger_budget(run_length: int | None, cost: float) -> str | None:
    """The smallest usual share of the run that buys a better answer."""
    least = max(_CLEARLY_MORE * cost, _USEFUL_BUDGET)
    return next((f"`budget='{share}%'`" for share in (25, 100) if share * (run_length or 0) / 100 >= least), None)


def _settling_budget(run_length: int | None, cost: float) -> str:
    updates = math.ceil(max(2 * _CLEARLY_MORE * cost, _USEFUL_BUDGET) / 500) * 500
    return _larger_budget(run_length, 1.5 * cost) or f"`budget='{updates} steps'`"


def of_no_trials(settings: Settings) -> str | None:
    """If the user has paid for some."""
    if settings.budget is None or not settings.searches:
        return None
    cure = "Raise `budget`" if settings.is_default("val_batches") else "Raise `budget`, or lower `val_batches`"
    return (
        f"`budget={settings.budget!r}` ended before the first trial, so the suggestion rests on the sweep alone and the"
        f" best rate may lie on either side. {cure}."
    )


def of_the_trials(answer: Answer, scope: Scope, settings: Settings, cost: float) -> str | None:
    """A reason for a warning."""
    budget = _settling_budget(scope.run_length, cost)
    if settings.trial_steps or not settings.is_default("trials"):
        budget += f" without `{'trial_steps' if settings.trial_steps else 'trials'}`"
    if not answer.has_learnt:
        is_as_long = _CLEARLY_MORE * answer.updates > (scope.run_length or math.inf)
        cure = "The run is hardly longer." if is_as_long else f"Longer trials would settle it: {budget}."
        return (
            f"The trials of {answer.updates} updates learnt nothing that tells good rates from bad, so the suggestion"
            f" is a guess. {cure}"
        )
    if answer.open_side:
        end, side, bound = ("lowest", "below", "min_lr") if answer.open_side < 0 else ("highest", "above", "max_lr")
        move = f"Lower `{bound}`." if answer.open_side < 0 else f"Raise `{bound}` past {scope.highest_lr:g}."
        cure = move if answer.is_at_a_bound else f"More trials would settle it: {budget}."
        return f"The best trial had the {end} rate that was tried, so the best rate may lie {side} it. {cure}"
    if answer.allowance > _LARGE_ALLOWANCE:
        return (
            f"The suggestion is {10**answer.allowance:.0f} times below the best rate for {answer.updates} updates,"
            f" because a longer run of this kind needs a lower one. Longer trials would settle it: {budget}."
        )
    return None


def of_the_length(answer: Answer, scope: Scope, cost: float) -> str | None:
    """No reason for a warning: most runs are far longer than their trials, and most suggestions hold."""
    if answer.updates and scope.run_length is None:
        more = _settling_budget(None, cost)
        return f"The run's length is unknown. If it is far longer than the trials, {more} may find a better rate."
    budget = _larger_budget(scope.run_length, cost)
    if not (answer.updates and budget and scope.run_length and scope.run_length > _FAR_LONGER * answer.updates):
        return None
    times = scope.run_length / answer.updates
    return f"The run is {times:.0f} times as long as the trials, so {budget} may well find a better rate."


def of_the_batches(repeats_after: int | None, longest_trial: int) -> str | None:
    """If trials were fitted to a few batches that the run sees only once."""
    if repeats_after is None or longest_trial <= repeats_after:
        return None
    return (
        f"The training loader is a stream that cannot be rewound, so the trials went round its first {repeats_after}"
        " batches, and may have overfitted them. Give the test a `dataloader=` that can be read many times."
    )
