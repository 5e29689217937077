"""Other people's data, which is kept beside the checkout and never in it."""

import os
from pathlib import Path

REFERENCE = Path(os.environ.get("SWEEP_REFERENCE") or Path(__file__).parents[2] / "shared/reference")
