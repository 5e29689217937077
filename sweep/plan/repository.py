"""Reads an engine's git repository. A local one is read where it lies, and a URL from a copy in the cache.

Only the driver runs git, and nothing here writes into a repository of the user's.
"""

import os
import re
import subprocess
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from sweep.core.errors import UsageError
from sweep.core.files import replacing, write_text
from sweep.core.redact import hide_text, scrub, secrets_in
from sweep.model import Commit, digest

IMPORT_ROOTS = ("", "python/")  # vLLM's package is at the root of its repository, and SGLang's is in python/
FULL_HASH = re.compile(r"[0-9a-f]{40}")

_URL = re.compile(r"(https?|ssh|git|file)://|\w[\w.-]*@\w[\w.-]*:")
# No such text can be read as an option, a range, a refspec or a pattern.
_REF = re.compile(r"(?!.*\.\.)(?P<name>\w[\w./+@#=-]*)([~^]\d*)*")
_PULL_REQUEST = re.compile(r"(?:refs/)?((?:pull|merge-requests)/\d+/(?:head|merge))")
_REMOTE_HEAD = "refs/sweep/head"  # where a copy keeps the remote's HEAD
# The first kind that a repository has is its main branch. HEAD is last, as a checkout's may be any branch.
# Any other remote may be a contributor's, whose main branch holds the changes that are to be judged.
_MAIN_BRANCHES = (
    ("refs/heads/main", "refs/remotes/origin/main", "refs/remotes/upstream/main"),
    ("refs/heads/master", "refs/remotes/origin/master", "refs/remotes/upstream/master"),
    (_REMOTE_HEAD, "refs/remotes/origin/HEAD", "refs/remotes/upstream/HEAD"),
)
_STAGED_FOR_S = 24 * 3600
# A hook, or `git rebase --exec`, points these at its own repository.
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
_STALL_LIMIT = ("-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=120")


class GitFailed(UsageError):
    """Its message is git's own."""


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


def git(folder: Path, *words: str) -> str:
    """Runs git in the repository whose root is `folder`, and never in one that only encloses it."""
    env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}
    env["GIT_CEILING_DIRECTORIES"] = str(folder.resolve().parent)
    argv = ["git", "-C", str(folder), *words]
    try:
        answer = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except FileNotFoundError:
        raise GitFailed("git is not installed here.") from None
    if answer.returncode:
        said = " ".join(answer.stderr.decode(errors="replace").split()).removeprefix("fatal: ")
        raise GitFailed(hide_text(scrub(said, secrets_in(words, {}))))
    return os.fsdecode(answer.stdout)


def checked_out(folder: Path) -> Commit | None:
    """What a checkout holds now. None if git cannot say, as for a folder that is no repository."""
    try:
        [head] = _commits(folder, "--max-count=1", "HEAD")
        changes = git(folder, "status", "--porcelain", "--untracked-files=normal")
    except GitFailed:
        return None
    return Commit(head.hash, head.subject, dirty=bool(changes))


def _commits(folder: Path, *selection: str) -> list[Commit]:
    """Anyone may write a pull request's subject, so what could steer a terminal is left out of it."""
    lines = git(folder, "rev-list", "--format=%H %s", *selection, "--").split("\n")[1::2]
    pairs = (line.partition(" ") for line in lines)
    return [Commit(name, "".join(filter(str.isprintable, subject))) for name, _, subject in pairs]


class Repository:
    """`source` is a folder or a URL. Its login is used for fetching, and is neither stored nor shown."""

    def __init__(self, source: str, cache: Path) -> None:
        self._source, self.name = source, hide_text(source)
        self.is_remote = is_url(source)
        self.folder = cache / "repositories" / f"{digest(self.name)}.git" if self.is_remote else Path(source)
        self.notes: list[str] = []
        self._fetched: set[str] = set()
        self._files: dict[str, dict[str, str]] = {}
        try:
            self._open()
        except (GitFailed, OSError) as error:
            raise UsageError(f"Cannot open {self.name} as the root of a git repository: {error}") from None

    def resolve(self, ref: str, pin: str | None = None) -> Commit:
        """The commit that `ref` names now or, given a `pin`, the one that it named earlier."""
        if not (parsed := _REF.fullmatch(ref)):
            raise UsageError(f"ref={ref} is not a branch, a tag, a commit or pull/N/head.")
        wanted, name = pin or ref, parsed["name"]
        if FULL_HASH.fullmatch(wanted) and (commit := self.commit(wanted)):
            return commit
        if self.is_remote:
            self._fetch_for(name, pin)
        if commit := self.commit(wanted):
            return commit
        if pin:
            raise UsageError(
                f"{self.name} no longer has {pin}, at which this run keeps {ref}. "
                "Add refresh_refs=true to look the ref up again."
            )
        remedy = "Check the name."
        if not self.is_remote:
            remedy = "Check the name, fetch it there, or give the repository's URL as the source."
        raise UsageError(f"{self.name} has no branch, tag, commit or pull request '{ref}'. {remedy}")

    def commit(self, ref: str) -> Commit | None:
        """Looks a ref up among what is here already."""
        if not _REF.fullmatch(ref):
            return None
        if self.is_remote:
            ref = re.sub(r"^HEAD(?=$|[~^])", _REMOTE_HEAD, ref)
        try:
            return _commits(self.folder, "--max-count=1", f"{ref}^{{commit}}")[0]
        except GitFailed:
            return None

    def between(self, good: Commit, bad: Commit) -> list[Commit]:
        """The first parents of `bad` that descend from `good`, oldest first. The last is `bad` itself."""
        if good.hash == bad.hash:
            raise UsageError(f"Both ends are the same commit, {good}.")
        if not self._is_ancestor(good.hash, bad.hash):
            remedy = "Choose two commits of one branch."
            if self._is_ancestor(bad.hash, good.hash):
                remedy = "It is the newer of the two, so swap them."
            raise UsageError(f"{good} is not an ancestor of {bad} in {self.name}. {remedy}")
        # A branch's commits from before it merged `good` lack whatever `good` had gained by then.
        span = f"{good.hash}..{bad.hash}"
        descendants = set(git(self.folder, "rev-list", "--ancestry-path", span, "--").split())
        first_parents = _commits(self.folder, "--first-parent", "--reverse", span)
        return [commit for commit in first_parents if commit.hash in descendants]

    def fork_point(self, commit: Commit, target: Commit | None = None) -> Commit | None:
        """The newest commit that it shares with `target`, or else with the main branch."""
        try:
            return self.commit(git(self.folder, "merge-base", commit.hash, *self._targets(target)).strip())
        except GitFailed:
            return None

    def merge_base(self, commit: Commit, target: Commit | None = None) -> Commit | None:
        """What the commit's changes were made on. If it is merged already, that is still an earlier one."""
        if self.is_remote and not target:
            self._fetch_for("main")
            if not (self.commit("main") or self.commit("master")):
                self._fetch_for("HEAD")
        if (base := self.fork_point(commit, target)) != commit:
            return base
        later = ("--ancestry-path", "--merges", "--topo-order", "--reverse", f"^{commit.hash}")
        for merge in _commits(self.folder, *later, *self._targets(target))[:1]:
            if not self._is_ancestor(commit.hash, f"{merge.hash}^"):
                return self.fork_point(commit, self.commit(f"{merge.hash}^"))
        return self.commit(f"{commit.hash}^")

    def files(self, commit: Commit) -> dict[str, str]:
        """The hash of each file's content, by its path."""
        if commit.hash not in self._files:
            listing = git(self.folder, "ls-tree", "-r", "-z", commit.hash)
            entries = (entry.partition("\t") for entry in listing.split("\0") if entry)
            self._files[commit.hash] = {path: about.split()[2] for about, _, path in entries}
        return self._files[commit.hash]

    def read(self, commit: Commit, path: str) -> str:
        """Empty if the commit has no such file."""
        content = self.files(commit).get(path)
        return git(self.folder, "cat-file", "blob", content) if content else ""

    def import_root(self, commit: Commit, package: str) -> str | None:
        files = self.files(commit)
        return next((root for root in IMPORT_ROOTS if f"{root}{package}/__init__.py" in files), None)

    @cached_property
    def ever_tracked(self) -> set[str]:
        """The path of every file that any commit has had."""
        options = ("--all", "--root", "--no-renames", "--no-show-signature", "--diff-filter=A", "--name-only")
        return set(git(self.folder, "log", *options, "--format=", "-z").split("\0"))

    def archive(self, commit: Commit, folder: str, file: Path) -> None:
        """Writes one folder of the commit as a .tar.gz, whose paths start with that folder's own name."""
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file, concurrent=True) as partial:
            options = ("--format=tar.gz", "-1", f"--prefix={Path(folder).name}/", f"--output={partial}")
            git(self.folder, "archive", *options, f"{commit.hash}:{folder}")

    def mark_staged(self) -> None:
        """For a day, a driver that cannot reach the remote may use what was just fetched."""
        for refspec in self._fetched:
            write_text(self._staged_mark(refspec), refspec, concurrent=True)

    def _open(self) -> None:
        if self.is_remote and not self.folder.exists():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.folder}.lock"):
                if not self.folder.exists():
                    with replacing(self.folder) as partial:
                        git(partial.parent, "init", "--bare", "--template=", partial.name)
        git(self.folder, "rev-parse", "--git-dir")

    def _targets(self, target: Commit | None) -> list[str]:
        if target:
            return [target.hash]
        for patterns in _MAIN_BRANCHES:
            if tips := git(self.folder, "for-each-ref", "--format=%(objectname)", *patterns).split():
                return tips
        return []

    def _is_ancestor(self, earlier: str, later: str) -> bool:
        return not git(self.folder, "rev-list", "--max-count=1", earlier, f"^{later}", "--")

    def _fetch_for(self, name: str, pin: str | None = None) -> None:
        """The tags come too, because one of them says what an installed release was built from."""
        self._fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        if name == "HEAD":
            self._fetch_if_there("HEAD", _REMOTE_HEAD)
        if request := _PULL_REQUEST.fullmatch(name):
            self._fetch_if_there(f"refs/{request[1]}", f"refs/{request[1]}")
        wanted = pin or name
        if FULL_HASH.fullmatch(wanted) and not self.commit(wanted):
            self._fetch_if_there(wanted, f"refs/sweep/commits/{wanted}")

    def _fetch_if_there(self, theirs: str, ours: str) -> None:
        try:
            self._fetch(f"+{theirs}:{ours}")
        except UsageError as error:
            raise UsageError(f"'{theirs.removeprefix('refs/')}' was not found. {error}") from None

    def _fetch(self, *refspecs: str) -> None:
        """Each is fetched once for a run, so that all its refs are from one moment."""
        if self._fetched.issuperset(refspecs):
            return
        # A credential helper would save the URL's password.
        no_helper = ("-c", "credential.helper=") if re.search(r"://[^/@]+:[^/@]+@", self._source) else ()
        fetch = ("fetch", "--quiet", "--no-tags", "--no-write-fetch-head")
        prune = ("--prune",) if "*" in refspecs[0] else ()  # a deleted branch must not resolve
        try:
            with FileLock(f"{self.folder}.lock"):
                git(self.folder, *_STALL_LIMIT, *no_helper, *fetch, *prune, "--", self._source, *refspecs)
        except GitFailed as error:
            if not self._were_staged(refspecs):
                raise UsageError(f"Cannot fetch from {self.name}: {error}") from None
            self.notes.append(f"Cannot fetch from {self.name}, so its refs are as `stage` found them.")
        else:
            self._fetched.update(refspecs)

    def _were_staged(self, refspecs: Sequence[str]) -> bool:
        marks = [self._staged_mark(refspec) for refspec in refspecs]
        return all(mark.exists() and time.time() - mark.stat().st_mtime < _STAGED_FOR_S for mark in marks)

    def _staged_mark(self, refspec: str) -> Path:
        return self.folder / "staged" / digest(refspec)
