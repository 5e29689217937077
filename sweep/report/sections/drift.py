"""How far the log-probabilities of two sides lie apart, and where most."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sweep.analysis.divergence import TIMES_OWN_VARIATION, Distribution, Drift, Place
from sweep.analysis.names import Names, eval_name
from sweep.analysis.rows import grouped
from sweep.analysis.statistics import Verdict
from sweep.analysis.verdicts import DriftChange
from sweep.report.document import Alert, Code, Numeric, Record, Table

DRIFT_NOTE = (
    "Drift is the mean KL divergence, in nats, between the two sides' choices of a next token after the same "
    f"text. Its limit is verdict.max_drift, or {TIMES_OWN_VARIATION} times what batching does to the "
    "baseline if that is more."
)
_WORST_PLACES = 5
_SHOWN_CHARACTERS = 50


def drift_tables(changes: Sequence[DriftChange], names: Names, titles: dict[str, str]) -> Iterator[Table]:
    compared = ((change, change.drift) for change in changes if change.drift)
    for arm, own in grouped(compared, lambda item: item[0].match.arm).items():
        paths, places = [], []
        for change, drift in own:
            rows = change.match.rows
            subject = {"Server": names.server(rows), "Eval": eval_name(rows[0])}
            paths += [({**subject, **_path_record(drift, path)}, rows) for path in drift.whole.paths]
            if drift.paths_beyond_limit:
                worst = drift.whole.worst(_WORST_PLACES)
                places += [({"Server": subject["Server"], **_place_record(one)}, rows) for one in worst]
        for title, lines in (("Drift", paths), ("Where it drifted most", places)):
            records, about = [record for record, _ in lines], [rows for _, rows in lines]
            yield Table.of(f"{title}: {titles[arm]}", records, about=about)


def _path_record(drift: Drift, path: str) -> Record:
    found = drift.whole.paths[path]
    return {
        "Path": path,
        "Tokens": Numeric(len(found.places)),
        "Divergence": Numeric(nats(found.mean)),
        "Baseline's own": Numeric(nats(drift.own.mean)),
        "Limit": Numeric(nats(drift.limit)),
        "Top token changed": Numeric(f"{found.top_changes:.1%}"),
        "Verdict": Alert(Verdict.DRIFTED) if path in drift.paths_beyond_limit else Verdict.WITHIN_THRESHOLD,
        "Note": None if drift.tokenized_alike else Alert("the sides split the text into different tokens"),
    }


def _place_record(place: Place) -> Record:
    return {
        "Path": place.path,
        "Divergence": Numeric(nats(place.divergence)),
        "After": Code(_quoted(_text_before(place))),
        "Baseline": _likeliest(place.before),
        "Candidate": _likeliest(place.after),
    }


def _text_before(place: Place) -> str:
    return (place.prompt + "".join(place.written))[-_SHOWN_CHARACTERS:]


def _likeliest(distribution: Distribution) -> Code:
    tokens = sorted(distribution, key=distribution.__getitem__, reverse=True)[:2]
    return Code(", ".join(f"{_quoted(token)} {math.exp(distribution[token]):.0%}" for token in tokens))


def _quoted(text: str) -> str:
    """Spaces and line ends are tokens too, so they must show."""
    return json.dumps(text, ensure_ascii=False)


def own_variation_note(row: Mapping[str, Any]) -> str:
    """What one row of `drift` says by itself."""
    return f"log-probabilities stored; batching moves them by {nats(row['own_divergence'])} nats"


def nats(divergence: float) -> str:
    return f"{divergence:.2g}"


def drift_json(change: DriftChange) -> dict[str, Any]:
    if not (drift := change.drift):
        return {"divergence": None, "paths": {}, "worst": []}
    return {
        "divergence": drift.size,
        "own_divergence": drift.own.mean,
        "limit": drift.limit,
        "tokenized_alike": drift.tokenized_alike,
        "paths": {
            path: {"tokens": len(found.places), "divergence": found.mean, "top_changes": found.top_changes}
            for path, found in drift.whole.paths.items()
        },
        "worst": [
            {
                "path": place.path,
                "divergence": place.divergence,
                "after": _text_before(place),
                "baseline": place.before,
                "candidate": place.after,
            }
            for place in drift.whole.worst(_WORST_PLACES)
        ],
    }
