"""The fixed acceptance length of InferenceX's agentic points, which it looks up in its "golden" curves."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweep.config.library import read_yaml
from sweep.core.json_records import convert
from sweep.engines.base import Flags, as_mapping

_FOLDERS = ("infx/golden_al_distribution", "golden_al_distribution")
_METHODS = {"mtp", "eagle3", "dspark", "dflash"}
_EAGLE3_MODELS = ("minimaxm3", "kimik2.5")  # for the others, SGLang's EAGLE is the model's own MTP head


def find_curves(folders: Sequence[Path]) -> Path | None:
    return next(filter(Path.is_dir, (folder / name for name in _FOLDERS for folder in folders)), None)


def drafting(flags: Flags) -> dict[str, Any]:
    """Either engine's speculation, in the keys of vLLM's `speculative-config`."""
    if "speculative-algorithm" not in flags:
        return as_mapping(flags.get("speculative-config")) or {}
    method = str(flags["speculative-algorithm"]).lower()
    if method == "dflash":  # its block includes the token that is verified
        tokens = int(flags.get("speculative-num-draft-tokens", 0)) - 1
    else:
        tokens = flags.get(
            "speculative-dspark-block-size" if method == "dspark" else "speculative-num-steps", 0
        )
    model = flags.get("speculative-draft-model-path")
    return {"method": method, "num_speculative_tokens": tokens, "model": model}


def golden_length(curves: Path, model_prefix: str, draft: dict[str, Any]) -> float | None:
    """From the one curve whose conditions fit most closely. None if there is no such curve or length."""
    method = str(draft.get("method")).lower()
    if method in ("eagle", "nextn"):
        method = "eagle3" if model_prefix in _EAGLE3_MODELS else "mtp"
    facts = {
        "method": method,
        "draft_family": "gqa" if "gqa" in str(draft.get("model")).lower() else "default",
        "draft_sample": draft.get("draft_sample_method"),
        "verify": draft.get("rejection_sample_method"),
        "draft_kv_cache_dtype": draft.get("kv_cache_dtype"),
    }
    fitting = {}
    for name, conditions in _conditions(curves).items():
        if model_prefix in conditions.pop("model_prefixes", ()) and conditions.items() <= facts.items():
            fitting[name] = len(conditions)
    closest = [name for name, count in fitting.items() if count == max(fitting.values())]
    if len(closest) != 1:
        return None
    for modes in read_yaml(curves / f"{closest[0]}.yaml").values():  # beside the model, there are remarks
        if isinstance(modes, dict) and "thinking_on" in modes:
            lengths = convert(modes["thinking_on"] or {}, dict[int, float], "thinking_on")
            return dict[int, float](lengths).get(int(draft.get("num_speculative_tokens", 0)))
    return None


def _conditions(curves: Path) -> dict[str, dict[str, Any]]:
    """Which points each curve is for. Before there was a list of that, the curve's name said it."""
    if (listed := curves / "identities.yaml").is_file():
        identities = convert(read_yaml(listed), dict[str, dict[str, Any]], listed.name)
        return {name: dict(identity.get("select", {})) for name, identity in identities.items()}
    conditions: dict[str, dict[str, Any]] = {}
    for file in curves.glob("*.yaml"):
        prefix, *words = re.split("[_-]", file.stem)
        own = {"model_prefixes": [prefix], "method": min(_METHODS.intersection(words), default=None)}
        if "gqa" in words:
            own["draft_family"] = "gqa"
        if "probabilistic" in words:
            own["draft_sample"] = "probabilistic"
        conditions[file.stem] = own
    return conditions
