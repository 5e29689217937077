"""The base class for a workload in a user's own Python file. docs/extending.md has an example."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

from pydantic import PrivateAttr

from sweep.core import json_records
from sweep.core.errors import Failure, UsageError
from sweep.core.json_records import check_size, read_records
from sweep.core.status import Status
from sweep.core.user_code import file_of
from sweep.model import digest
from sweep.workloads.base import DataFile, Run
from sweep.workloads.files import Prompt, reading
from sweep.workloads.lines import LeftOut, LineReader
from sweep.workloads.prompts import OwnPrompts, Survey, prompt_in

_TRIED_REQUESTS = 8  # while planning, so that a mistake is found before any server boots


class CustomWorkload(OwnPrompts):
    """Define `request`, and declare each setting as a field with its type and its default."""

    _notes: list[str] = PrivateAttr()

    @abstractmethod
    def request(self, index: int, random: Random) -> dict[str, Any]:
        """Request number `index`, as a line of a prompt file would give it.

        It must depend only on the settings, `records` and its arguments, as it may be asked for again.
        """

    @property
    def records(self) -> Sequence[Any]:
        """The JSON records of `load.file`, if there is one."""
        return self.data.records if self.data else ()

    def prompt(self, index: int, seed: int) -> Prompt:
        return self._checked_request(index, seed)[0]

    def read(self, run: Run) -> None:
        if self.file:
            with reading(self.file) as path:
                self._data = _read_records(path, path.stat().st_mtime_ns)
        try:
            tried = [self._checked_request(index, seed=0) for index in range(_TRIED_REQUESTS)]
        except Failure as failure:
            raise UsageError(failure.message) from None
        left_out = LeftOut()
        left_out.keys.update(key for _, unused in tried for key in unused)
        self._survey = Survey.of(prompt for prompt, _ in tried)
        self._notes = left_out.notes(f"workload={run.workload_name}")

    def unused_settings(self) -> dict[str, str]:
        return dict.fromkeys(("isl", "input_bounds"), "the workload gives the prompts")

    def notes(self) -> Sequence[str]:
        return self._notes

    def _checked_request(self, index: int, seed: int) -> tuple[Prompt, list[str]]:
        place = f"Request {index} of {type(self).__name__}"
        try:
            request = self.request(index, Random(f"{seed} {index}"))
        except Exception as error:  # a user's code can raise anything
            file = file_of(type(self))
            raise Failure(
                Status.BAD_PROMPTS, f"{place} failed. {file.explain(error) if file else error}"
            ) from None
        try:
            prompt, unused = prompt_in(request, LineReader(Path()))
        except (ValueError, TypeError) as error:  # the second is for a value that JSON cannot hold
            raise Failure(Status.BAD_PROMPTS, f"{place} cannot be sent: {error}.") from None
        if prompt is None:
            raise Failure(Status.BAD_PROMPTS, f"{place} cannot be sent: it has no user's message.")
        return prompt, unused


@lru_cache(maxsize=8)  # every cell asks for the same file
def _read_records(path: Path, modified: int) -> DataFile:
    check_size(path, [path], json_records.MAX_BYTES)
    records = [record for _, record in read_records(path, json_records.MAX_BYTES)]
    return DataFile(str(path), digest(records), records)
