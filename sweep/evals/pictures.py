"""The image eval's pictures: one plain shape in one colour, on white."""

import base64
import io
import re

# Asked outright for colour and shape, a small model gives only one of them.
QUESTION = "Describe this picture in one sentence."
COLOURS = {"red": (220, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 220)}
# How much of its bounding box each shape covers.
SHAPES = {"circle": 0.785, "square": 1.0, "triangle": 0.5}

_SIDE, _MARGIN = 448, 96
_PNG_URL = "data:image/png;base64,"


def draw(colour: str, shape: str) -> str:
    """The picture as a data URL."""
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (_SIDE, _SIDE), "white")
    pen, fill = ImageDraw.Draw(picture), COLOURS[colour]
    near, far = _MARGIN, _SIDE - _MARGIN
    if shape == "circle":
        pen.ellipse((near, near, far, far), fill)
    elif shape == "square":
        pen.rectangle((near, near, far, far), fill)
    else:
        pen.polygon([(near, far), (_SIDE // 2, near), (far, far)], fill)
    png = io.BytesIO()
    picture.save(png, "PNG")
    return _PNG_URL + base64.b64encode(png.getvalue()).decode()


def recognise(url: str) -> str | None:
    """Tells from its pixels what a picture made by `draw` shows, such as "red circle"."""
    from PIL import Image, ImageChops

    try:
        picture = Image.open(io.BytesIO(base64.b64decode(url.removeprefix(_PNG_URL)))).convert("RGB")
    except (OSError, ValueError):
        return None
    drawn = picture.crop(ImageChops.invert(picture).getbbox())
    area = drawn.width * drawn.height
    pixels = {rgb: count for count, rgb in drawn.getcolors() or ()}
    for colour, rgb in COLOURS.items():
        if rgb in pixels:
            shape = min(SHAPES, key=lambda shape: abs(SHAPES[shape] - pixels[rgb] / area))
            return f"{colour} {shape}"
    return None


def last_named(text: str) -> str | None:
    """The colour that a reply names last, with its shape, such as "red circle"."""
    words = re.findall(r"[a-z]+", text.lower())
    colours = [place for place, word in enumerate(words) if word in COLOURS]
    if not colours:
        return None
    # The next shape, for "a red circle on a white square"; or the one before, for "the circle is red".
    nearby = words[colours[-1] :] + words[: colours[-1]][::-1]
    return next((f"{words[colours[-1]]} {word}" for word in nearby if word in SHAPES), None)
