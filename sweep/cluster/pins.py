"""The images and revisions that earlier runs used in a results directory."""

from collections.abc import Iterator

from sweep.plan.plan import Plan
from sweep.runtimes.staging import Pins
from sweep.store.journal import read_journal


def stored_pins(plan: Plan) -> Pins:
    """A resumed run goes on with what its newest rows ran on, so that one curve never mixes two."""
    architectures = {work.server.hardware: work.server.cpu_architecture for work in plan.works}
    real = (row for _, row in read_journal(plan.results_dir / "journal.jsonl") if not row["simulated"])
    rows = [row for row in real if row.get("started_at") and row.get("engine_build")]
    pins = Pins()
    for row in sorted(rows, key=lambda row: row["started_at"]):
        pins |= Pins(revisions=row.get("revisions") or {})
        digest = row["engine_build"].partition(" + ")[0]
        if row.get("image") and digest.startswith("sha256:") and not plan.config.refresh_images:
            image = row["image"], architectures.get(row["hardware"], "of another plan")
            checked_at = {image: row["image_checked_at"].timestamp()} if row.get("image_checked_at") else {}
            pins |= Pins(images={image: digest}, checked_at=checked_at)
    return pins


def describe_kept(stored: Pins, used: Pins) -> Iterator[str]:
    for image, digest in used.images.items():
        if stored.images.get(image) == digest:
            yield (
                f"This resumed run keeps {image[0]} at {digest}, the image of its saved rows. "
                "Add refresh_images=true to look the tag up again."
            )
