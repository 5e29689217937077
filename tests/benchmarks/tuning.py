"""How often a share of the boots finds a recipe within 3% of the best. Every figure is simulated.

python -m tests.benchmarks.tuning [--limited] [--edition N] [--seeds N] [--at-once N] [--tpe]
"""

import argparse
import random
from statistics import mean

from sweep.analysis.statistics import unpaired
from sweep.plan.tuning import confirming_boots
from tests.tuning import landscapes, limited
from tests.tuning.simulation import starting_combination, tune_on


def with_tpe(landscape, seed):
    """Optuna's own sampler with as many trials. A combination that it asks for again costs no boot."""
    import optuna  # no dependency of ours: `pip install optuna`

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rng, axes = random.Random(f"{landscape.name} {seed}"), landscape.axes
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4, multivariate=True)
    study, seen = optuna.create_study(direction="maximize", sampler=sampler), {}
    study.enqueue_trial(dict(zip(axes, starting_combination(landscape, rng), strict=True)))

    def objective(trial):
        combination = tuple(trial.suggest_categorical(name, values) for name, values in axes.items())
        if combination not in seen:
            seen[combination] = landscape.measure(combination, rng) or 0
        if len(seen) == landscape.boots - sum(confirming_boots(landscape.boots)):
            study.stop()
        return seen[combination]

    study.optimize(objective, n_trials=200)
    return max(seen, key=seen.get)


def covers_the_truth(landscape, winner, start, outcome):
    """Whether the interval of the gain holds the true gain, or None if there is no interval."""
    if winner == start or len(outcome["winner"]["scores"]) < 2:
        return None
    low, high = unpaired(outcome["start"]["scores"], outcome["winner"]["scores"]).interval(1)
    return low <= landscape.truth[winner] / landscape.truth[start] - 1 <= high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limited", action="store_true", help="with limits of batch and cache, on a tenth")
    parser.add_argument("--edition", type=int, help="of the landscapes kept aside; else those of development")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=1, help="how many servers the cluster holds")
    parser.add_argument("--tpe", action="store_true", help="use Optuna's TPE sampler instead")
    options = parser.parse_args()
    found, covered, by_chance = [], [], []
    family = limited if options.limited else landscapes
    for each in family.held_out(options.edition) if options.edition else family.development():
        if options.tpe:
            winners = [with_tpe(each, seed) for seed in range(options.seeds)]
        else:
            runs = [tune_on(each, seed, options.at_once) for seed in range(options.seeds)]
            winners = [winner for winner, _, _ in runs]
            covered += [holds for run in runs if (holds := covers_the_truth(each, *run)) is not None]
        found += (own := [winner in each.good for winner in winners])
        by_chance.append(each.random_success)
        size = f"{len(each.truth):4} combinations, {each.boots} boots"
        print(f"{each.name:16}{size}: {mean(own):4.0%} (random search {by_chance[-1]:.0%})", flush=True)
    print(f"Simulated: {sum(found)} of {len(found)} runs, {mean(found):.1%} (random {mean(by_chance):.0%})")
    if covered:
        print(f"The interval held the true gain in {sum(covered)} of {len(covered)} runs.")


if __name__ == "__main__":
    main()
