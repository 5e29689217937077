"""The rows of `samples/`."""

from typing import Annotated, TypedDict

from sweep.columns.column import Column


class SampleRow(TypedDict):
    """What one worker was doing at one moment of a point."""

    point_id: Annotated[str, Column("The point during which the sample was taken.")]
    worker: Annotated[str, Column("The worker's name, such as `decode1`. It is empty for a lone server.")]
    time_s: Annotated[float, Column("When it was taken, from the start of the point.", "s")]
    running: Annotated[int | None, Column("The requests in the worker's batch.")]
    waiting: Annotated[int | None, Column("The requests in its queue.")]
    kv_use: Annotated[float | None, Column("The share of its KV cache in use, on its fullest rank.")]
    preemptions: Annotated[int | None, Column("Its preemptions since the start of the point.")]
    power_w: Annotated[float | None, Column("The power of its GPUs, if they are on the measuring node.", "W")]
