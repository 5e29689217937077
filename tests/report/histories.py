"""Made-up nightly runs, and how often `trend` is right about them."""

import math
from datetime import timedelta

import numpy as np

from sweep.analysis.steps import find_steps
from tests.report.runs import START, point, save


def night(number, points):
    """Gives the points that night's date."""
    began = START + timedelta(days=number)
    return [row | {"started_at": began, "finished_at": began + timedelta(minutes=2)} for row in points]


def save_nights(folder, nights, points_of, **run):
    """The folders' names run against the dates, so that only the dates can order them."""
    for number in range(nights):
        save(folder / f"night-{99 - number}", night(number, points_of(number)), **run)


def noisy_points(number, loss=0.0, concurrencies=(1, 2, 4, 8, 16), **columns):
    """Each has 1% noise, and the one at c=4 loses `loss`."""
    noise = np.random.default_rng(number).normal(0, 0.01, len(concurrencies))
    return [
        point(c, output_throughput=100 * c * math.exp(off) * (1 - loss * (c == 4)), **columns)
        for c, off in zip(concurrencies, noise, strict=True)
    ]


def share_right(histories, loss=0.0, at=None, nights=30, noise=0.01, night_noise=0.0, missing=0.0):
    """The share of histories of 20 points in which the first change is found at the right night.

    The first point loses `loss` at night `at`, or else at a random night with five on each side.
    With no loss, it is right to find nothing at all.
    """
    random, right = np.random.default_rng(0), 0
    for _ in range(histories):
        logs = (random.normal(size=(nights, 20)) * noise).T + random.normal(size=nights) * night_noise
        step = random.integers(5, nights - 4) if at is None else at
        logs[0, step:] += math.log1p(-loss)
        present = random.random(logs.shape) >= missing
        present[0, step] = True
        found = find_steps([row[kept] for row, kept in zip(logs, present, strict=True)], margin=0.01)
        changed = [
            np.flatnonzero(kept)[one.index]
            for steps, kept in zip(found, present, strict=True)
            for one in steps
            if one.lasted or not loss
        ]
        right += min(changed, default=None) == (step if loss else None)
    return right / histories


def share_of_drifts_found(histories, loss, nights=30, noise=0.01):
    """The shares of histories in which a steady loss at one of 20 points is found at all, and found as one
    drift whose total is within a quarter of the truth.
    """
    random, found, whole = np.random.default_rng(0), 0, 0
    for _ in range(histories):
        logs = random.normal(size=(20, nights)) * noise
        logs[0] += np.linspace(0, math.log1p(-loss), nights)
        steps = [step for step in find_steps(logs, margin=0.01)[0] if step.stands]
        found += any(step.after < step.before for step in steps)
        if len(steps) == 1 and steps[0].drift_end:
            whole += abs(math.expm1(steps[0].after - steps[0].before) + loss) < loss / 4
    return found / histories, whole / histories
