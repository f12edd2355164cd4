"""Say why a suggestion is in doubt, and what would settle it."""

import math
import re

from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.suggest.answer import Answer, Scope

_FAR_LONGER = 20  # times the trials
_CLEARLY_MORE, _USEFUL_BUDGET = 2, 750  # times the cost so far, and updates: less buys no better answer
_SCORES = re.compile(
    r"acc|accuracy|top\d|f1|auc|auroc|m?ap|m?iou|precision|recall|bleu|rouge\w*|psnr|ssim|r2|reward|spearman|pearson"
)
_COSTS = re.compile(r"loss|err|error|nll|mse|rmse|mae|perplexity|ppl|wer|cer|neg|negative|minus")
_FULL_RUNS = "Only full runs at a few rates, compared by the task's own score, can settle it."

RPROP = "Rprop reads the rate at its first update only, so the sweep says nothing of it. Keep its default."
TOO_LITTLE_TIME = (
    "The range test has no suggestion: it takes at most a fifth of `max_time`, which is too little for it. Give it a"
    " `budget`, or find the rate in a run of its own, with `stop_after=True`."
)
LOADER_RUNS_THE_NETWORK = (
    "the training loader calls the model to make its batches, as in reinforcement learning, so a lower loss does not"
    f" mean a better rate. {_FULL_RUNS}"
)
INPUTS_DEPEND_ON_THE_WEIGHTS = (
    "The network's inputs depend on its weights, as in reinforcement learning, so a lower loss does not mean a better"
    f" rate. {_FULL_RUNS}"
)
OPPONENTS = (
    "The optimizers step on different losses, as those of a GAN do, so a lower loss for one of them does not mean a"
    f" better rate. {_FULL_RUNS}"
)
COLLAPSE = (
    "The loss goes on falling at rates far above those at which the model learns. That happens when a self-supervised"
    " net collapses, or when units die on unscaled targets. If the targets are unscaled, standardize them. Otherwise"
    " judge the trials by a score: `budget='100%', monitor='val_acc', monitor_mode='max'`."
)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+\d?", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())


def names_a_score(name: str) -> bool:
    """Return whether a higher value is better, by the sound of its name."""
    return any(map(_SCORES.fullmatch, _words(name))) and not any(map(_COSTS.fullmatch, _words(name)))


def wrong_direction(settings: Settings) -> str | None:
    """Explain it if the monitor's name says that `monitor_mode` is the wrong way round."""
    words = _words(settings.monitor or "")
    is_cost, is_score = (any(map(kind.fullmatch, words)) for kind in (_COSTS, _SCORES))
    if settings.monitor_mode == "min" and names_a_score(settings.monitor or ""):
        return f"`monitor={settings.monitor!r}` is read as a loss. If higher is better, set `monitor_mode='max'`."
    if settings.monitor_mode == "max" and is_cost and not is_score and not {"neg", "negative", "minus"} & set(words):
        return f"`monitor={settings.monitor!r}` is read as a score. If lower is better, set `monitor_mode='min'`."
    return None


def target_network(name: str) -> str:
    """Explain that the step calls a frozen copy of the network."""
    return (
        f"The training step calls `{name}`, a frozen copy of the network, as DQN and BYOL do to get their targets. A"
        f" lower loss against such a copy does not mean a better rate. {_FULL_RUNS}"
    )


def silenced_callbacks(names: list[str]) -> str:
    """Explain that the test has run without callbacks that change the task. Another rank may have the names."""
    return (
        f"{', '.join(names) or 'A callback'} changes the batches or the gradients, and was silent during the range"
        f" test, so the test was of another task. Pass `with_callbacks={names or ['...']}` to test with it."
    )


def _larger_budget(run_length: int | None, cost: float) -> str | None:
    """Return the smallest usual share of the run that buys a better answer."""
    least = max(_CLEARLY_MORE * cost, _USEFUL_BUDGET)
    return next((f"`budget='{share}%'`" for share in (25, 100) if share * (run_length or 0) / 100 >= least), None)


def _settling_budget(run_length: int | None, cost: float, settings: Settings) -> str:
    updates = math.ceil(max(2 * _CLEARLY_MORE * cost, _USEFUL_BUDGET) / 500) * 500
    budget = _larger_budget(run_length, _CLEARLY_MORE * cost) or f"`budget='{updates} steps'`"
    fixed = [f"`{name}`" for name in ("trials", "trial_steps") if getattr(settings, name)]
    return f"{budget} without {' and '.join(fixed)}" if fixed else budget


def no_trials(settings: Settings) -> str | None:
    """Explain it if the user has paid for trials, and got none."""
    if settings.budget is None or not settings.searches:
        return None
    cure = "Raise `budget`" if settings.is_default("val_batches") else "Raise `budget`, or lower `val_batches`"
    return (
        f"`budget={settings.budget!r}` ended before the first trial, so the suggestion rests on the sweep alone and the"
        f" best rate may lie on either side. {cure}."
    )


def weak_trials(answer: Answer, scope: Scope, settings: Settings, cost: float) -> str | None:
    """Explain it if the trials cannot tell good rates from bad."""
    is_as_long = _CLEARLY_MORE * answer.updates > (scope.run_length or math.inf)
    longer = f"Longer trials would settle it: {_settling_budget(scope.run_length, cost, settings)}."
    cure = "The run is hardly longer than the trials." if is_as_long else longer
    if answer.doubt == "no learning":
        return (
            f"The trials of {answer.updates} updates learnt nothing that tells good rates from bad, so the suggestion"
            f" is a guess. {cure}"
        )
    if answer.doubt == "unstable start":
        return (
            f"The trials of {answer.updates} updates were stable only at rates that hardly move the weights, as happens"
            f" at the start of fine-tuning. A full run often does best at a far higher rate, so the suggestion is a"
            f" guess. {cure}"
        )
    return None


def not_bracketed(answer: Answer, scope: Scope, settings: Settings, cost: float) -> str:
    """Explain that the best trial was the lowest or the highest."""
    end, side, bound = ("lowest", "below", "min_lr") if answer.open_side < 0 else ("highest", "above", "max_lr")
    move = f"Lower `{bound}`." if answer.open_side < 0 else f"Raise `{bound}` past {scope.highest_lr:g}."
    more = f"More trials would settle it: {_settling_budget(scope.run_length, cost, settings)}."
    return (
        f"The best trial had the {end} rate that was tried, so the best rate may lie {side} it."
        f" {move if answer.is_at_a_bound else more}"
    )


def sweep_never_rose(settings: Settings) -> str:
    """Explain that the sweep has ended too early."""
    return (
        f"The loss never turned upward, so `max_lr={settings.last_lr:g}` was too low and the best rate may be higher"
        " than the suggestion. Raise `max_lr`."
    )


def repeated_batches(repeats_after: int | None, longest_trial: int) -> str | None:
    """Explain it if trials were fitted to a few batches that the run sees only once."""
    if repeats_after is None or longest_trial <= repeats_after:
        return None
    return (
        f"The training loader is a stream that cannot be rewound, so the trials went round its first {repeats_after}"
        " batches, and may have overfitted them. Give the test a `dataloader=` that can be read many times."
    )


def advice(answer: Answer, scope: Scope, settings: Settings, cost: float) -> str | None:
    """Name a budget that may find a better rate. This is no warning: most runs are far longer than their trials."""
    if answer.updates and scope.run_length is None:
        more = _settling_budget(None, cost, settings)
        return f"The run's length is unknown. If it is far longer than the trials, {more} may find a better rate."
    budget = _larger_budget(scope.run_length, cost)
    if not (answer.updates and budget and scope.run_length and scope.run_length > _FAR_LONGER * answer.updates):
        return None
    times = scope.run_length / answer.updates
    return f"The run is {times:.0f} times as long as the trials, so {budget} may well find a better rate."
