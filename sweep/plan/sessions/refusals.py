"""Finds the settings that do not suit sessions."""

from collections.abc import Iterator

from sweep.model.load import Load


def session_problems(load: Load) -> Iterator[str]:
    if load.request_rate:
        yield "Sessions set their own pace, so they take a concurrency and no request_rate."
    if load.api != "chat":
        yield "Sessions are sent as messages, so they need load.api=chat."
    if load.measure == "steady":
        yield "Sessions have no steady state. In place of load.measure=steady, set load.duration_s."
    if load.images:
        yield "load.images adds images to random prompts, not to sessions."
    if load.start_within and not load.duration_s:
        yield "load.start_within needs load.duration_s."
