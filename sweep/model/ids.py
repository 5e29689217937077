"""How ids are made.

A run resumes by looking its ids up among the stored rows. Whatever changes an id therefore makes users'
finished sweeps run again. tests/release holds the ids that must stay as they are.
"""

import hashlib
import json
from typing import Any


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def set_fields(value: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults.

    Ids are made from these, so adding a field with a default changes no id. Renaming a field or changing its
    default does. The default must be a plain value, not a `default_factory`.
    """
    fields = value.__dataclass_fields__
    return {name: item for name in fields if (item := getattr(value, name)) != fields[name].default}
