"""Makes images of random pixels, so that no cache of the server's has seen one before."""

import base64
import io
from typing import Any

import numpy as np


def image_part(random: np.random.Generator, width: int, height: int) -> dict[str, Any]:
    """Returns a JPEG image as a part of a chat message."""
    from PIL import Image

    jpeg = io.BytesIO()
    Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8)).save(jpeg, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
