"""Reads the command line, and turns each outcome into an exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from sweep.core.errors import UsageError, suggest
from sweep.core.files import CACHE_VARIABLE, absolute
from sweep.core.redact import scrub, secrets_in
from sweep.core.version import __version__

if TYPE_CHECKING:
    from sweep.plan.plan import Plan

_USAGE = """\
python -m sweep +exp=NAME [overrides]           run, or resume
       python -m sweep init CHECKPOINT hardware=NAME --out FILE    write a first experiment
       python -m sweep plan +exp=NAME [overrides]      show the grid and every command
       python -m sweep stage +exp=NAME [overrides]     download weights, images and eval data
       python -m sweep check +exp=NAME [overrides]     find what would fail
       python -m sweep serve +exp=NAME [overrides]     boot one server and keep it up
       python -m sweep status RESULTS_DIR              show progress, failures and the time left
       python -m sweep report RESULTS_DIR...           write the reports of one run, or of several
       python -m sweep compare DIR_A [DIR_B]           judge one run's arms, or one run against another
       python -m sweep trend RESULTS_DIR...            find the first run at which something changed
       python -m sweep explain DIR_A [DIR_B]           say why a profiled step takes its time
       python -m sweep bisect --good REF --bad REF +exp=NAME [overrides]
       python -m sweep export RESULTS_DIR --format FORMAT --out PATH
       python -m sweep import-inferencex MASTER_YAML KEY... --out FILE [--recipes DIR]
       python -m sweep COMMAND --help                  show that command's options"""
_EXAMPLES = """\
examples:
  Arms compare a change with the experiment as it stands, and give a verdict (docs/ab-test.md):
    python -m sweep +exp=quickstart +arms.uncached.args.disable-radix-cache=true repeats=4
  With repeats=auto, the arms are booted until each verdict is clear:
    python -m sweep +exp=quickstart +arms.uncached.args.disable-radix-cache=true repeats=auto
  Axes try every combination of some flags' values (docs/experiments.md):
    python -m sweep +exp=quickstart '+axes.args.max-running-requests=[2,4]'
  Limits bound the latency, and a search finds the highest load within them (docs/latency-limits.md):
    python -m sweep +exp=quickstart limits.median_tpot_ms=200 search=true concurrency=1..16
  Tuning looks for the best combination within a budget of boots (docs/tuning.md):
    python -m sweep +exp=quickstart +axes.args.max-running-requests=1..8 \\
      +axes.args.chunked-prefill-size=64..512 tune.boots=6
  An endpoint is a server that is already running (docs/endpoint.md):
    python -m sweep +exp=endpoint url=http://127.0.0.1:8000 concurrency=1..64

common overrides (docs/reference/keys.md has them all):
  model=NAME  'hardware=[b200,b300]'  engine=sglang   choose from the groups below; a list runs each
  concurrency=1..64  isl=1024  osl=256                replace a value on every row; a range doubles
  +only.tp=4                                          keep only the points that match
  +server.args.FLAG=VALUE  +server.env.NAME=VALUE     set this on every server; null removes it
  results_dir=DIR                                     write the results there
  cluster=rehearsal                                   simulate the run, with no GPU
  retry_failed=true                                   run the failed points again"""


def main(argv: Sequence[str]) -> int:
    try:
        command = _COMMANDS.get(argv[0]) if argv else None
        status = command(argv[1:]) if command else _run(argv)
        sys.stdout.flush()
    except UsageError as error:
        print(f"error: {scrub(str(error), secrets_in(argv, {}))}", file=sys.stderr)  # Hydra quotes overrides
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `plan | head`
        _discard_output()
        return 128 + signal.SIGPIPE
    except OSError as error:  # such as a full disk under the standard output, or a deleted working directory
        print(f"error: {error}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return 1
    return status


def _discard_output() -> None:
    """Otherwise Python would try again, as it exits, to write what is left."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"python -m sweep {name}", description=description, allow_abbrev=False)


def _with_config(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="overrides of the config")
    parser.add_argument(
        "--config-dir", "-cd", type=Path, metavar="DIR", help="your own files, laid out like conf/"
    )
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config, and stop")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # it always is
    parser.add_argument("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.multirun:
        raise UsageError("--multirun would share no server. Give lists instead: hardware=[b200,b300].")
    for override in arguments.overrides:
        if "=" not in override and not override.startswith("~"):
            hint = suggest(override, _COMMANDS) if override == argv[0] else "Lists take no spaces: key=[a,b]."
            raise UsageError(f"'{override}' is neither a command nor KEY=VALUE, such as +exp=NAME. {hint}")
    if str(arguments.config_dir).startswith("~"):
        arguments.config_dir = absolute(str(arguments.config_dir))
    return arguments


def _print_config(arguments: argparse.Namespace) -> int:
    from sweep.config.compose import Library
    from sweep.config.run import validate
    from sweep.plan.plan import as_yaml

    library = Library(arguments.config_dir)
    validate(data := library.compose(arguments.overrides), library)
    print(as_yaml(data), end="")
    return 0


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m sweep",
        _USAGE,
        formatter_class=argparse.RawTextHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("--help", "-h", action="store_true", help="show this, with the options of each group")
    parser.add_argument("--version", action="version", version=__version__)
    arguments = _with_config(parser, argv)
    if arguments.help:
        from sweep.config.compose import Library
        from sweep.config.library import GROUPS

        library = Library(arguments.config_dir)
        groups = [f"  {group}: {', '.join(library.options(group))}" for group in ("exp", *GROUPS)]
        print(parser.format_help(), _EXAMPLES, "\nconfig groups:", *groups, sep="\n")
        return 0
    if arguments.cfg:
        return _print_config(arguments)
    plan = _make_plan(arguments, downloads=True)
    from sweep.cli.run import run_plan

    return run_plan(plan)


def _make_plan(
    arguments: argparse.Namespace,
    downloads: bool = False,
    planner: Callable[[Sequence[str], Path | None], "Plan"] | None = None,
) -> "Plan":
    """With `downloads`, a `load.file` on the hub is fetched first, since a point's id goes by its content."""
    from sweep.plan.plan import make_plan

    planner = planner or make_plan
    plan = planner(arguments.overrides, arguments.config_dir)
    if plan.config.cache_dir:
        os.environ[CACHE_VARIABLE] = plan.config.cache_dir
    if downloads and plan.downloads:
        for name, download in plan.downloads.items():
            print(f"Downloading and reading {name}. This is done once.", flush=True)
            download()
        plan = planner(arguments.overrides, arguments.config_dir)
    for note in plan.notes:
        print(f"warning: {note}", file=sys.stderr)
    return plan


def _on_a_plan(name: str, description: str, argv: Sequence[str]) -> int:
    """A command that takes a run's overrides. Its code is `NAME_plan` in `sweep.cli.NAME`."""
    arguments = _with_config(_parser(name, description), argv)
    if arguments.cfg:
        return _print_config(arguments)
    plan = _make_plan(arguments, downloads=name == "stage")
    applies_to_an_endpoint = name == "check" or (name == "stage" and plan.evals)
    if plan.config.url and not applies_to_an_endpoint:
        raise UsageError(f"With url= the server is already running, so there is nothing to {name}.")
    return int(getattr(import_module(f"sweep.cli.{name}"), f"{name}_plan")(plan))


def _on_results(module: str, name: str, argv: Sequence[str]) -> int:
    """A command that reads runs. Its docstring is its help."""
    command = getattr(import_module(f"sweep.cli.{module}"), name)
    return int(command(_parser(name, command.__doc__), argv))


def _plan(argv: Sequence[str]) -> int:
    parser = _parser("plan", "Shows the grid, the boots and every command. Needs no Ray, GPU or network.")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--json", action="store_true", help="one JSON object for each point")
    view.add_argument("--explain", action="store_true", help="say where each flag came from")
    view.add_argument("--diff", type=Path, metavar="FILE", help="compare with a saved `plan --json`")
    arguments = _with_config(parser, argv)
    if arguments.cfg:
        return _print_config(arguments)
    from sweep.cli.plan_text import describe
    from sweep.plan.diff import describe_changes, json_lines

    plan = _make_plan(arguments)
    if arguments.diff:
        lines = describe_changes(arguments.diff, plan)
    else:
        lines = json_lines(plan) if arguments.json else describe(plan, arguments.explain)
    print("\n".join(lines))
    return 0


def _bisect(argv: Sequence[str]) -> int:
    parser = _parser(
        "bisect", "Finds the first bad commit of server.source, or the first bad image (docs/bisect.md)."
    )
    parser.add_argument("--good", metavar="REF", help="a branch, tag or commit from before the regression")
    parser.add_argument("--bad", metavar="REF", help="a later one, which is slower, less accurate or failing")
    parser.add_argument(
        "--images", nargs="+", default=[], metavar="IMAGE", help="in place of refs, from good to bad"
    )
    parser.add_argument("--json", action="store_true", help="print only one JSON object on standard output")
    arguments = _with_config(parser, argv)
    # No image has an equals sign in its name, so overrides may follow the list.
    images = [word for word in arguments.images if "=" not in word]
    arguments.overrides += [word for word in arguments.images if "=" in word]
    arguments.overrides.sort(key=list(argv).index)
    if arguments.cfg:
        return _print_config(arguments)
    from sweep.cli.bisect import output_on_stderr, print_json
    from sweep.cli.run import run_plan
    from sweep.plan.bisection import bisect_commits, bisect_images

    if arguments.good and arguments.bad and not arguments.images:
        planner = partial(bisect_commits, arguments.good, arguments.bad)
    elif arguments.images and not (arguments.good or arguments.bad):
        planner = partial(bisect_images, images)
    else:
        raise UsageError("bisect takes either both --good REF and --bad REF, or --images A B C.")
    with output_on_stderr() if arguments.json else nullcontext():
        plan = _make_plan(arguments, downloads=True, planner=planner)
        status = run_plan(plan)
    if arguments.json:
        print_json(plan)
    return status


def _init(argv: Sequence[str]) -> int:
    parser = _parser(
        "init", "Writes a first experiment for a model, from its published recipe if it has one."
    )
    parser.add_argument("checkpoint", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="hardware, and perhaps engine, runtime, isl and osl"
    )
    parser.add_argument("--out", required=True, type=Path, help="such as my_conf/exp/qwen.yaml")
    parser.add_argument(
        "--recipes",
        metavar="URL_OR_DIR",
        help="vLLM's recipes (by default recipes.vllm.ai), a checkout of SGLang, or `none`",
    )
    parser.add_argument(
        "--config-dir", type=Path, metavar="DIR", help="your own files; by default those beside the new one"
    )
    arguments = parser.parse_intermixed_args(argv)
    from sweep.recipes.init import write_experiment

    written = write_experiment(
        arguments.checkpoint, arguments.overrides, arguments.recipes, arguments.out, arguments.config_dir
    )
    for warning in written.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(*written.lines, sep="\n")
    return 0


def _import_inferencex(argv: Sequence[str]) -> int:
    parser = _parser(
        "import-inferencex",
        "Writes an experiment file from entries of an InferenceX master config, or from an srt-slurm recipe.",
    )
    parser.add_argument("master_yaml", type=Path, help="a master config, or a recipe")
    parser.add_argument("keys", nargs="*", metavar="KEY", help="entries, or a recipe's variants")
    parser.add_argument("--out", required=True, type=Path, help="such as my_conf/exp/imported.yaml")
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")
    parser.add_argument(
        "--recipes", type=Path, action="append", default=[], metavar="DIR", help="a checkout with recipes"
    )
    parser.add_argument(
        "--allow-incomplete",
        action="store_true",
        help="import entries whose speculation or offload is unknown",
    )
    arguments = parser.parse_args(argv)
    from sweep.inferencex.importer import import_entries

    print(
        *import_entries(
            arguments.master_yaml,
            arguments.keys,
            arguments.out,
            arguments.force,
            arguments.recipes,
            arguments.allow_incomplete,
        ),
        sep="\n",
    )
    return 0


_COMMANDS: dict[str, Callable[[Sequence[str]], int]] = {
    "init": _init,
    "plan": _plan,
    "check": partial(_on_a_plan, "check", "Finds what would fail, without loading a model. Exits 0 or 2."),
    "stage": partial(_on_a_plan, "stage", "Downloads weights, images and eval data. Needs no GPU or Ray."),
    "serve": partial(_on_a_plan, "serve", "Boots the one server that the overrides select, and keeps it up."),
    "status": partial(_on_results, "status", "status"),
    **{name: partial(_on_results, "reports", name) for name in ("report", "compare", "trend", "export")},
    "explain": partial(_on_results, "explain", "explain"),
    "bisect": _bisect,
    "import-inferencex": _import_inferencex,
}
