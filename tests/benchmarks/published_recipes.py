"""Takes every single-node B200 command of vllm-project/recipes through `init`, and compares what is planned.

    python -m tests.benchmarks.published_recipes RENDERED_FOLDER [PART/PARTS]

Set SWEEP_PLAN_FROM_HUB=0, so that no checkpoint is looked up and only the recipes decide.
"""

import json
import re
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan
from sweep.recipes.init import write_experiment


def flags_of(argv):
    """Apart from the product's own reader, so that the two cannot share a mistake."""
    flags = {"tensor-parallel-size": ["1"]}
    for word in argv[3:]:
        if word.startswith("--"):
            name, *values = word[2:].replace("=", " ", 1).split(" ", 1)
            flags[name.replace("_", "-")] = values
        else:
            values.append(word)
    return flags


def outcomes(site, path, folder):
    first = json.loads(path.read_text())
    others = [json.loads((site / link[1:]).read_text()) for link in first.get("alternatives", {}).values()]
    renderings = [each for each in (first, *others) if each["deploy_type"] == "single_node"]
    name, out = str(path.parents[1].relative_to(site)), folder / "exp/new.yaml"
    out.unlink(missing_ok=True)
    try:
        warnings = write_experiment(name, ["hardware=b200"], str(site), out, None).warnings
    except UsageError as error:
        return [(name, "refused", str(error).rpartition(": ")[2]) for _ in renderings]
    servers = {work.points[0].grid_row: work.server for work in make_plan(["+exp=new"], folder).works}
    for text in warnings:  # two strategies may have one command, which is then planned once
        if twins := re.match(r"The strategy (\w+) is left out, because it is the same as (\w+)", text):
            servers[twins[1]] = servers.get(twins[2])
    return [(name, *outcome(each, servers.get(each["strategy"]), warnings)) for each in renderings]


def outcome(rendering, server, warnings):
    if server is None:
        reasons = [text for text in warnings if f"{rendering['strategy']} is left out" in text]
        return ("refused", reasons[0]) if reasons else ("WRONG", "missing, with no reason")
    theirs = flags_of(rendering["argv"]) | rendering["env"] | {"image": rendering["docker_image"]}
    ours = flags_of(server.argv) | dict(server.env) | {"image": server.runtime.image}
    with suppress(KeyError):
        del ours["VLLM_SERVER_DEV_MODE"]  # with which the runner resets the prefix cache
    differing = sorted(key for key in theirs.keys() | ours.keys() if theirs.get(key) != ours.get(key))
    if all(key not in ours and any(f"{key} is left out" in text for text in warnings) for key in differing):
        return ("left out, with the reason", ", ".join(differing)) if differing else ("same", "")
    return "WRONG", ", ".join(differing)


def main(site, part="1/1"):
    number, parts = map(int, part.split("/"))
    with TemporaryDirectory() as folder:
        paths = sorted(Path(site).glob("*/*/hw/b200.json"))[number - 1 :: parts]
        found = [each for path in paths for each in outcomes(Path(site), path, Path(folder))]
    for (kind, detail), count in sorted(Counter(each[1:] for each in found).items()):
        example = next(each[0] for each in found if each[1:] == (kind, detail))
        print(f"{count:4} {kind}: {detail} (such as {example})")
    print(len(paths), "checkpoints:", dict(Counter(each[1] for each in found)))
    return int(any(each[1] == "WRONG" for each in found))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
