"""The GSM8K problems, from a user's folder or from their public source."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock

from sweep.core.errors import UsageError
from sweep.core.json_records import convert, read_records, refusing_at
from sweep.core.paths import cache_dir
from sweep.evals.numbers import last_marked_number
from sweep.plan.evals import MAX_DATA_BYTES
from sweep.store.files import replacing

SOURCE = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data"
SHOTS = 5

# For each file, how many of its lines are used (None for all), and the SHA-256 of those.
PUBLISHED: dict[str, tuple[int | None, str]] = {
    "test.jsonl": (None, "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"),
    "train.jsonl": (SHOTS, "5cf05b0ccca50349f5f5185a439502ec50117d1021ec7dfce2f09dd2083f9a25"),
}


@dataclass(frozen=True)
class WordProblem:
    question: str
    answer: str  # a worked solution that ends with "#### number"


def load(name: str, folder: str | None, at_least: int) -> list[WordProblem]:
    """The problems of `test.jsonl` or `train.jsonl`. Without a folder, they are downloaded once."""
    try:
        path = Path(folder, name) if folder else _cached(name)
        problems = [_problem_in(record, path, place) for place, record in read_records(path, MAX_DATA_BYTES)]
    except OSError as error:
        raise UsageError(f"Cannot use GSM8K's {name}: {error}.") from None
    if len(problems) < at_least:
        raise UsageError(f"{path} has {len(problems)} problems, and needs at least {at_least}.")
    return problems


def _problem_in(record: Any, path: Path, place: str) -> WordProblem:
    with refusing_at(path, place):
        problem = convert(record, WordProblem)
        (problem.question + problem.answer).encode()  # raises for text that cannot be sent
        if last_marked_number(problem.answer) is None:
            raise ValueError("the answer has no '#### number'")
    return problem


def _cached(name: str) -> Path:
    path = cache_dir() / "gsm8k" / name
    if not (path.exists() and _is_published(name, path.read_bytes())):
        content = _download(name)
        with FileLock(f"{path}.lock"), replacing(path) as partial:
            partial.write_bytes(content)
    return path


def _download(name: str) -> bytes:
    url = f"{SOURCE}/{name}"
    try:
        response = httpx.get(url, follow_redirects=True, timeout=30)
    except httpx.HTTPError as error:
        raise UsageError(f"Cannot download {url}: {error}.") from None
    if not response.is_success:
        raise UsageError(f"Cannot download {url}: HTTP {response.status_code}.")
    used_lines, _ = PUBLISHED[name]
    content = b"".join(response.content.splitlines(keepends=True)[:used_lines])
    if not _is_published(name, content):
        raise UsageError(f"{url} is not the published file: its SHA-256 differs.")
    return content


def _is_published(name: str, content: bytes) -> bool:
    _, sha256 = PUBLISHED[name]
    return hashlib.sha256(content).hexdigest() == sha256
