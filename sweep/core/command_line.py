"""Splits a command into its flags, where only its words were stored: in a row, or in a saved plan."""

from collections.abc import Sequence


def split_at_flags(argv: Sequence[str]) -> list[list[str]]:
    """The words before the first flag, and then each flag together with the words that follow it."""
    groups = [list(argv[:1])]
    for word in argv[1:]:
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    return groups


def flags_in(argv: Sequence[str]) -> dict[str, list[str]]:
    """For `vllm serve m --seed 1`, this is `{"command": ["vllm", "serve", "m"], "--seed": ["1"]}`."""
    command, *flags = split_at_flags(argv)
    values = {"command": command} if command else {}
    for flag, *words in flags:
        name, *attached = flag.split("=", 1)
        values.setdefault(name, []).extend([*attached, *words])
    return values


def key_of(override: str) -> str:
    """`only.tp` for `+only.tp=4`."""
    return override.lstrip("+~").partition("=")[0]
