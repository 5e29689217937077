"""A results directory, opened for writing by one run at a time."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from sweep.columns.schema import BOOTS, EVALS, POINTS
from sweep.core.errors import UsageError
from sweep.core.files import write_bytes, write_text
from sweep.core.redact import hide_text
from sweep.core.user_code import UserFile
from sweep.store.files import (
    DamagedFile,
    Row,
    append_to_journal,
    read_journal,
    read_table,
    rows_of,
    write_table,
)
from sweep.store.results import RunInfo, run_info_of
from sweep.store.upgrade import stored_command, upgraded_rows

SCHEMAS = {"points": POINTS, "evals": EVALS, "boots": BOOTS}
_DETAILS = {"points": "requests", "evals": "answers"}
_SAMPLES, _PROFILES, _SUPERSEDED = "samples", "profiles", "superseded"
BEST_FILE, BEST_CONFIG_DIR = "best.yaml", "conf"


class CannotSave(Exception):
    """A write failed, for example because the disk is full. The run stops, and the command exits 1."""


class ResultsDirectory(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self._journal = path, path / "journal.jsonl"
        self.rows: dict[str, dict[str, Row]] = {table: {} for table in SCHEMAS}  # by row_id, oldest first
        self.publish_seconds = 0.0
        self._journaled = False
        try:
            self._lock()
            for table, row in read_journal(self._journal):
                self._remember(table, row)
            self._recover_from_tables()
            self._upgrade()
        except BaseException:
            self.close()
            raise

    def save(self, table: str, rows: list[Row], details: pa.Table | None = None) -> None:
        """Saves rows. `details` are their requests or answers, written first so that no row lacks them."""
        with self._saving():
            if details is not None:
                write_table(self._details_path(table, rows[0]), details)
            append_to_journal(self._journal, table, rows)
        for row in rows:
            self._remember(table, row)

    def save_observations(self, row_id: str, samples: pa.Table | None, traces: Mapping[str, bytes]) -> None:
        """Saves what was seen of the workers during a point, before the point's row is saved."""
        with self._saving():
            if samples is not None:
                write_table(self.path / _SAMPLES / f"{row_id}.parquet", samples)
            for name, content in traces.items():
                write_bytes(self.path / _PROFILES / row_id / name, content)

    def is_whole(self, table: str, row: Row) -> bool:
        """Whether the requests or answers behind a row can still be read."""
        if row.get("completed") is None and row.get("questions") is None:
            return True
        try:
            self._read_details(table, row)
        except DamagedFile:
            return False
        return True

    def answers(self, row: Any) -> list[Any]:
        """Those of an eval that was graded."""
        return rows_of(self._read_details("evals", row))

    def append_log(self, name: str, text: str) -> None:
        with self._saving():
            (self.path / name).parent.mkdir(exist_ok=True)
            with (self.path / name).open("a", encoding="utf-8") as log:
                log.write(text)

    def save_config(self, config_yaml: str) -> None:
        with self._saving():
            self._journal.touch()
            write_text(self.path / "config.yaml", config_yaml)

    def save_best(self, experiment: str | None, user_files: Mapping[Path, UserFile]) -> None:
        """Saves or removes best.yaml. `+exp=` looks only in an exp/ folder, so one holds a link to it.

        The user's Python files that it names are copied there. One that may hold a secret is only linked.
        """
        best, link = self.path / BEST_FILE, self.path / BEST_CONFIG_DIR / "exp" / BEST_FILE
        with self._saving():
            link.unlink(missing_ok=True)
            if experiment is None:
                best.unlink(missing_ok=True)
                return
            write_text(best, experiment)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path("../..", BEST_FILE))
            for name, file in user_files.items():
                copy = self.path / BEST_CONFIG_DIR / name
                if copy.resolve() == file.path.resolve():
                    continue
                write_text(copy, hide_text(file.source))
                if hide_text(file.source) != file.source:
                    copy.unlink()
                    copy.symlink_to(file.path)

    def publish(self, run: RunInfo, points: Sequence[Row], evals: Sequence[Row], simulated: bool) -> None:
        """Rewrites the tables. Rows that are not current go under superseded/."""
        began = time.monotonic()
        with self._saving():
            boots = self.rows["boots"].values()
            if other_kind := [row for row in boots if row["simulated"] != simulated]:
                self._write(f"{_SUPERSEDED}/boots.parquet", "boots", other_kind)
            self._write("boots.parquet", "boots", (row for row in boots if row["simulated"] == simulated))
            for table, current in (("evals", evals), ("points", points)):
                kept = {row["row_id"] for row in current}
                older = [row for row_id, row in self.rows[table].items() if row_id not in kept]
                if older or (self.path / _SUPERSEDED / f"{table}.parquet").exists():
                    self._write(f"{_SUPERSEDED}/{table}.parquet", table, older)
                for folder in (_DETAILS[table], *[_SAMPLES] * (table == "points")):
                    self._file_details(folder, kept)
                self._write(f"{table}.parquet", table, current, run)
        self.publish_seconds = time.monotonic() - began

    def was_finished(self) -> bool:
        """Whether the last run to write the tables had nothing left to do."""
        path = self.path / "points.parquet"
        run = run_info_of(read_table(path, columns=[])) if path.exists() else None
        return run is not None and not (run.unfinished_points or run.unfinished_checks)

    def _lock(self) -> None:
        ours = self._journal.exists() or (self.path / "points.parquet").exists()
        written = ("config.yaml", "report.md", "report.html", "requests", "answers", _SAMPLES, BEST_FILE)
        for name in () if ours else written:
            if (self.path / name).exists():
                raise UsageError(f"{self.path} holds someone else's {name}. Choose another results_dir.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.enter_context(FileLock(self.path / ".lock", blocking=False))
            self._folder = os.open(self.path, os.O_RDONLY)  # while it is open, no other can get its inode
            self.callback(os.close, self._folder)
        except Timeout:
            raise UsageError(
                f"Another run is writing to {self.path}. Wait, or choose another results_dir."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot use results_dir {self.path}: {error.strerror}.") from None

    def _recover_from_tables(self) -> None:
        """Restores from the tables any rows that the journal has lost. `publish` does the reverse."""
        for table in SCHEMAS:
            older, current = (
                self._read(self.path / folder / f"{table}.parquet") for folder in (_SUPERSEDED, "")
            )
            if any(row["row_id"] not in self.rows[table] for row in (*older, *current)):
                newer = list(self.rows[table].values())
                listed = {row["row_id"] for row in (*older, *current)}
                self.save(table, [*older, *current, *(row for row in newer if row["row_id"] not in listed)])

    def _upgrade(self) -> None:
        path = self.path / "points.parquet"
        command = stored_command(read_table(path, columns=[])) if path.exists() else []
        for table in SCHEMAS:
            stored = list(self.rows[table].values())
            rows = upgraded_rows(stored, self.path, command)
            self.rows[table] = {row["row_id"]: row for row in rows}
            # A message may quote a secret that only the command names, and this run replaces the command.
            if list(map(_messages, rows)) != list(map(_messages, stored)):
                self.save(table, rows)

    def _read(self, path: Path) -> list[Row]:
        try:
            return rows_of(read_table(path)) if path.exists() else []
        except DamagedFile:
            with self._saving():
                path.replace(path.with_suffix(f".damaged-{int(time.time())}"))
            return []

    def _remember(self, table: str, row: Row) -> None:
        self.rows[table].pop(row["row_id"], None)
        self.rows[table][row["row_id"]] = row

    def _write(self, name: str, table: str, rows: Iterable[Row], run: RunInfo | None = None) -> None:
        write_table(
            self.path / name, pa.Table.from_pylist(list(rows), SCHEMAS[table]), asdict(run) if run else None
        )

    def _file_details(self, name: str, current: set[str]) -> None:
        """Moves a folder's files to or from superseded/, so that each follows its row."""
        here, aside = self.path / name, self.path / _SUPERSEDED / name
        moves = [(path, aside) for path in here.glob("[!.]*.parquet") if path.stem not in current]
        moves += [(path, here) for path in aside.glob("[!.]*.parquet") if path.stem in current]
        for path, folder in moves:
            folder.mkdir(parents=True, exist_ok=True)
            path.replace(folder / path.name)

    def _read_details(self, table: str, row: Row) -> pa.Table:
        paths = [self._details_path(table, row), self._details_path(table, row, _SUPERSEDED)]
        return read_table(next(filter(Path.exists, paths), paths[0]))

    def _details_path(self, table: str, row: Row, folder: str = "") -> Path:
        return self.path / folder / _DETAILS[table] / f"{row['row_id']}.parquet"

    def require_in_place(self) -> None:
        """Writing on after a move would split the run between two folders, neither of them whole."""
        same = self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._folder))
        if not same or (self._journaled and not self._journal.exists()):
            raise CannotSave(
                f"{self.path} was moved or emptied during the run. If it was moved, the rows so far are in "
                "it: set results_dir to its new place, and run the same command to resume."
            )
        self._journaled = self._journal.exists()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            self.require_in_place()
            yield
            self.require_in_place()
        except OSError as error:
            raise CannotSave(
                f"Cannot write to {self.path}: {error.strerror or error}. "
                "Earlier rows are intact. Run the same command to resume."
            ) from None


def _messages(row: Row) -> object:
    return row.get("error"), row.get("warnings")
