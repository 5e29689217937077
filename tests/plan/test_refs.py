"""A ref becomes a commit once for a run, by real git."""

import pytest

from sweep.cli.plan_text import describe
from sweep.core.errors import UsageError
from sweep.core.redact import hide_argv
from sweep.plan.bisection import bisect_commits
from sweep.plan.plan import make_plan
from tests.serve.repositories import Repo, Site

PACKAGE = {"python/sglang/__init__.py": ""}


@pytest.fixture
def repo(tmp_path):
    """`feature` has two commits of its own, and main has moved on since it began."""
    repo = Repo(tmp_path / "site/sglang")
    repo.first, repo.base = repo.commit("Begin", PACKAGE), repo.commit("The base")
    repo.git("tag", "--annotate", "--message=A release", "1.10", repo.first)
    repo.branch("feature")
    repo.commit("Half of it")
    repo.feature = repo.commit("Fuse the \x1b[2Jnorm")
    repo.switch("main")
    repo.main = repo.commit("Something else")
    return repo


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_CACHE_DIR", str(tmp_path / "cache"))
    common = ["+exp=quickstart", "hardware=cpu", "concurrency=1", f"results_dir={tmp_path / 'results'}"]
    return lambda *overrides: make_plan([*common, *overrides])


def commits(plan):
    return [(point.arms[0], point.columns()["engine_commit"]) for point in plan.points]


def save(plan):
    plan.results_dir.mkdir(exist_ok=True)
    (plan.results_dir / "config.yaml").write_text(plan.config_yaml)


@pytest.mark.parametrize("key", ["server", "arms.pr"])
def test_a_single_arm_is_compared_with_its_merge_base(key, plan, repo):
    planned = plan(f"+{key}.source={repo}", "+arms.pr.ref=feature")
    assert commits(planned) == [("baseline", repo.base), ("pr", repo.feature)]
    text = "\n".join(describe(planned, explain=False))
    assert f"{repo.base[:9]} · TP1 · baseline" in text and "\x1b" not in text
    assert f'{repo.base[:9]} "The base", the merge base of feature in {repo}' in text


def test_what_is_merged_already_is_compared_with_what_it_was_made_on(plan, repo):
    assert commits(plan(f"server.source={repo}", "+arms.pr.ref=main"))[0] == ("baseline", repo.base)
    repo.git("merge", "--quiet", "--no-edit", "feature")
    repo.commit("Later")
    assert commits(plan(f"server.source={repo}", "+arms.pr.ref=feature"))[0] == ("baseline", repo.base)


def test_refs_can_be_an_axis_and_two_names_of_a_commit_give_one_server(plan, repo):
    planned = plan(f"server.source={repo}", f"+axes.ref=[1.10,main~1,{repo.base[:8]},main...feature]")
    assert [commit for _, commit in commits(planned)] == [repo.first, repo.base]
    moved = planned.works[0].server.at_commit(planned.refs.resolve(str(repo), "main~1"))
    assert moved.id == planned.works[1].server.id != planned.works[0].server.id


def test_a_resumed_or_repeated_run_keeps_its_commits(plan, repo, tmp_path):
    overrides = (f"server.source={repo}", "+arms.pr.ref=feature")
    first = plan(*overrides)
    save(first)
    save(plan(f"server.source={repo}", "server.ref=main"))  # another run in the folder loses no pin
    repo.branch("feature", "main")
    rebased = repo.commit("Rebased")

    resumed = plan(*overrides)
    assert commits(resumed) == commits(first) and "keeps feature at" in resumed.notes[0]
    assert commits(make_plan([*first.command[3:], f"results_dir={tmp_path / 'new'}"])) == commits(first)
    assert commits(plan(*overrides, "refresh_refs=true")) == [("baseline", repo.main), ("pr", rebased)]


def test_a_rehearsal_pins_nothing_for_the_real_run(plan, repo):
    save(plan(f"server.source={repo}", "server.ref=main", "simulate=true"))
    newer = repo.commit("Newer")
    assert commits(plan(f"server.source={repo}", "server.ref=main")) == [("baseline", newer)]


def test_a_pull_request_is_fetched_and_its_login_is_kept_nowhere(plan, repo, tmp_path, monkeypatch):
    repo.git("update-ref", "refs/pull/7/head", repo.feature)
    repo.git("branch", "--quiet", "-D", "feature")
    with Site(repo.folder.parent, login="me:s3cret-word") as site:
        url = site.url.replace("//", "//me:s3cret-word@") + "/sglang"
        planned = plan(f"server.source={url}", "+arms.pr.ref=pull/7/head")
        assert commits(planned) == [("baseline", repo.base), ("pr", repo.feature)]
        assert commits(plan(f"server.source={url}")) == [("baseline", repo.main)]
        with pytest.raises(UsageError, match="'pull/8/head' was not found"):
            plan(f"server.source={url}", "server.ref=pull/8/head")
        with pytest.raises(UsageError, match="Cannot fetch") as refused:
            plan(f"server.source={url.replace('s3cret', 's3cret-wrong')}")
        monkeypatch.setenv("SWEEP_CACHE_DIR", str(tmp_path / "cache/another"))
        assert commits(plan(f"server.source={url}", f"+arms.pr.ref={repo.feature}")) == commits(planned)
    shown = [planned.config_yaml, planned.command, planned.works, planned.points[0].columns(), refused.value]
    stored = [file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file()]
    assert "s3cret" not in str([shown, stored])


def test_an_unreachable_remote_is_an_error_unless_the_ref_is_staged_or_pinned(plan, repo):
    with Site(repo.folder.parent) as site:
        overrides = (f"server.source={site.url}/sglang", "+arms.pr.ref=feature")
        online = plan(*overrides)
    with pytest.raises(UsageError, match=f"Cannot fetch from {site.url}/sglang: .*onnect"):
        plan(*overrides)
    assert commits(make_plan(online.command[3:])) == commits(online)
    online.refs.repositories[0].mark_staged()
    offline = plan(*overrides)
    assert commits(offline) == commits(online) and "as `stage` found them" in offline.notes[0]


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ("server.source={} server.ref=nope", "has no branch, tag, commit or pull request 'nope'"),
        ("server.source={} server.ref=--output=x", "is not a branch, a tag"),
        ("server.source={} server.ref=main..feature", "is not a branch, a tag"),
        ("server.source={} server.ref=main engine=vllm", "has no package vllm at"),
        ("server.source={}/python server.ref=main", "as the root of a git repository"),
        ("server.source={} +arms.pr.ref=1.10", "1.10 has no merge base"),
        ("server.source={} +commits=main", "should be HASH:REF:SOURCE"),
        ("+arms.pr.ref=main", "ref needs a repository"),
    ],
)
def test_bad_input_is_refused(overrides, error, plan, repo):
    with pytest.raises(UsageError, match=error):
        plan(*overrides.format(repo).split())


def test_the_commits_between_two_ends_are_first_parents(plan, repo):
    repo.git("merge", "--quiet", "--message=Merge it", "feature")
    repository = plan(f"server.source={repo}", "server.ref=main").refs.repository(str(repo))
    first, tip, feature, before = map(repository.resolve, ["1.10", "main", "feature", "main^"])
    subjects = [commit.subject for commit in repository.between(first, tip)]
    assert subjects == ["The base", "Something else", "Merge it"]
    for ends, error in {(tip, first): "swap", (feature, before): "one branch", (tip, tip): "same"}.items():
        with pytest.raises(UsageError, match=error):
            repository.between(*ends)


def test_a_branchs_commits_from_before_it_merged_the_good_end_are_not_searched(plan, repo):
    repo.switch("feature")
    repo.git("merge", "--quiet", "--message=Catch up", "main")
    repo.commit("The rest")
    repository = plan(f"server.source={repo}", "server.ref=main").refs.repository(str(repo))
    between = repository.between(*map(repository.resolve, ["main", "feature"]))
    assert [commit.subject for commit in between] == ["Catch up", "The rest"]


def test_a_contributors_main_is_compared_with_its_merge_base(plan, repo):
    repo.git("update-ref", "refs/remotes/fork/main", repo.feature)
    assert commits(plan(f"server.source={repo}", "+arms.pr.ref=fork/main"))[0] == ("baseline", repo.base)


def test_a_bisection_refuses_an_axis_of_refs(plan, repo):
    with pytest.raises(UsageError, match=r"Remove axes\.ref"):
        bisect_commits("1.10", "main", ["+exp=quickstart", f"server.source={repo}", "+axes.ref=[1.10,main]"])


def test_a_command_keeps_the_user_that_git_over_ssh_needs():
    urls = ["server.source=ssh://git@host/repo", "server.source=ssh://git:hunter2@host/repo"]
    assert hide_argv(urls) == [urls[0], "server.source=ssh://<hidden>@host/repo"]
