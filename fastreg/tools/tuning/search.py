"""The search, on Optuna, and the fresh runs that test its winner."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from fastreg.tools.tuning import verdict
from fastreg.tools.tuning.report import Trial, Tuning
from fastreg.tools.tuning.runner import Choice, Run, Runner
from fastreg.tools.tuning.space import OFF, Space
from fastreg.tools.tuning.verdict import Estimate

_SEARCH, _SAMPLER, _FRESH = range(3)


class AllDiverged(RuntimeError):
    """Every run diverged, so there is no result to report."""


def import_optuna() -> ModuleType:
    try:
        import optuna
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("tuning needs Optuna: pip install optuna", name="optuna") from error
    return optuna


def derived_seed(seed: int, *purpose: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1)[0])


def open_study(storage: Any, problem: object, epochs: int) -> Any:
    """Opens or creates the study. Its name is a hash of the problem, so trials of different problems never mix."""
    optuna = import_optuna()
    if isinstance(storage, os.PathLike) or (isinstance(storage, str) and "://" not in storage):
        journal = optuna.storages.journal.JournalFileBackend(os.path.expanduser(storage))
        storage = optuna.storages.JournalStorage(journal)
    name = "fastreg-" + hashlib.sha256(repr((problem, epochs)).encode()).hexdigest()[:16]
    pruner = optuna.pruners.PercentilePruner(75, n_warmup_steps=epochs // 2)  # gentle: regularized runs start slowly
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(storage=storage, study_name=name, pruner=pruner, load_if_exists=True)
    finally:
        optuna.logging.set_verbosity(verbosity)


def best_rate(study: Any, runner: Runner, rates: list[float], seed: int) -> float:
    """The learning rate that suits early stopping alone, so that a better rate is not mistaken for regularization."""
    if "lr" not in study.user_attrs:
        variants = {str(rate): {"lr": rate} for rate in rates}
        runs = runner.repeat("learning rate", variants, [derived_seed(seed, _SEARCH)])
        scores = {float(rate): run.score for rate, run in runs if not run.diverged}
        if not scores:
            raise AllDiverged(f"the loss became NaN or infinite at every learning rate, down to {min(rates):g}")
        study.set_user_attr("lr", min(scores, key=scores.__getitem__))
    return study.user_attrs["lr"]


def _try_one(study: Any, runner: Runner, space: Space, seed: int) -> None:
    optuna, scores = import_optuna(), []
    trial = study.ask()
    # Seeded by the trial's number, so that processes, and a search that resumes, do not repeat each other's draws.
    sampler_seed = derived_seed(seed, _SAMPLER, trial.number)
    study.sampler = optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=len(space.starts()) + 2)
    choice = space.choice({name: trial.suggest_float(name, OFF, 1) for name in (*space.ranges, "lr")})
    trial.set_user_attr("settings", choice)

    def watch(score: float) -> None:
        scores.append(score)
        trial.report(min(scores), len(scores))
        if len(scores) < runner.epochs and trial.should_prune():
            raise optuna.TrialPruned

    try:  # with one seed for all trials, they differ by their settings alone
        study.tell(trial, runner.run(choice, derived_seed(seed, _SEARCH), watch).score)
    except optuna.TrialPruned:
        study.tell(trial, state=optuna.trial.TrialState.PRUNED)


def _search(study: Any, runner: Runner, space: Space, trials: int, seed: int) -> list[Trial]:
    """Runs trials until `trials` of them have finished. One whose process was killed does not count."""
    state = import_optuna().trial.TrialState

    def finished() -> list[Any]:
        return study.get_trials(deepcopy=False, states=(state.COMPLETE, state.PRUNED))

    for start in space.starts():
        study.enqueue_trial(start, skip_if_exists=True)
    runner.stage("trials", trials, done=len(finished()))
    while len(finished()) < trials:
        _try_one(study, runner, space, seed)
    return [Trial(each.user_attrs["settings"], each.value, each.state == state.PRUNED) for each in finished()]


def _retrain(runner: Runner, variants: dict[str, Choice], seeds: list[int]) -> Iterable[list[Run]]:
    """Each variant's runs, of which only the best keeps its model."""
    runs: dict[str, list[Run]] = {name: [] for name in variants}
    for name, run in runner.repeat("fresh seeds", variants, seeds):
        runs[name].append(run)
        for worse in sorted(runs[name], key=lambda run: run.score)[1:]:
            worse.model = None
    return runs.values()


def _effects(runner: Runner, space: Space, winner: Choice, tuned: list[Run], seeds: list[int]) -> dict[str, Estimate]:
    """How much the loss rises when each of the winner's regularizers is removed, and the others stay."""
    used = [name for name in space.ranges if winner[name] != space.plain[name]]
    without: dict[str, list[Run]] = {name: [] for name in used}
    for name, run in runner.repeat("what mattered", {name: winner | {name: space.plain[name]} for name in used}, seeds):
        without[name].append(replace(run, model=None))
    return {name: verdict.gain(runs, tuned[: len(seeds)]) for name, runs in without.items()}


def search(study: Any, runner: Runner, space: Space, trials: int, seed: int, usage: Callable[[Choice], str]) -> Tuning:
    """Searches, and retrains the winner on fresh seeds. `usage` turns settings into instructions for the report."""
    tried = _search(study, runner, space, trials, seed)
    winner = min((trial for trial in tried if not trial.pruned), key=lambda trial: trial.score).settings
    seeds = [derived_seed(seed, _FRESH, number) for number in range(verdict.SEEDS)]
    plain, tuned = _retrain(runner, {"plain": space.plain, "tuned": winner}, seeds)
    gain = verdict.gain(plain, tuned, candidates=len(tried))

    effects = _effects(runner, space, winner, tuned, seeds[: verdict.FEWER_SEEDS]) if gain.positive else {}
    ahead = gain.mean > 0 and sum(run.score for run in tuned) < sum(run.score for run in plain)
    settings, runs = (winner, tuned) if ahead else (space.plain, plain)
    best = min(runs, key=lambda run: run.score)
    if best.diverged:
        raise AllDiverged("the loss became NaN or infinite on every fresh seed")
    losses = [run.loss for run in plain], [run.loss for run in tuned]
    return Tuning(dict(settings), best.model, space, winner, *losses, gain, effects, tried, usage(settings))
