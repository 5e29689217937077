"""The images and revisions that earlier runs used in a results directory."""

from collections.abc import Iterator

from sweep.plan.plan import Plan
from sweep.runtimes.hub import AS_CACHED
from sweep.runtimes.needs import Pins, repositories
from sweep.store.journal import read_journal


def stored_pins(plan: Plan) -> Pins:
    """A resumed run goes on with what its newest rows ran on, so that one curve never mixes two."""
    architectures = {work.server.hardware: work.server.cpu_architecture for work in plan.works}
    real = (row for _, row in read_journal(plan.results_dir / "journal.jsonl") if not row["simulated"])
    rows = [row for row in real if row.get("started_at") and row.get("engine_build")]
    # The first release recorded no revisions. It always used the copy in the cache.
    booted = {row["server_id"] for row in rows}
    used = (each for work in plan.works if work.server.id in booted for each in repositories(work.server))
    pins = Pins(revisions=dict.fromkeys(map(str, used), AS_CACHED))
    for row in sorted(rows, key=lambda row: row["started_at"]):
        kept = row.get("image") and not plan.config.refresh_images
        image = str(row.get("image")), architectures.get(row["hardware"], "of another plan")
        images = {image: row["engine_build"].partition(" + ")[0]} if kept else {}
        checked = {image: row["image_checked_at"].timestamp()} if kept and row.get("image_checked_at") else {}
        pins |= Pins(images, row.get("revisions") or {}, checked_at=checked)
    return pins


def describe_kept(stored: Pins, used: Pins) -> Iterator[str]:
    for image, digest in used.images.items():
        if stored.images.get(image) == digest:
            yield (
                f"This resumed run keeps {image[0]} at {digest}, the image of its saved rows. "
                "Add refresh_images=true to look the tag up again."
            )
