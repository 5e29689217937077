"""Asks about nine pictures, each of one plain shape in one colour, one at a time and then all at once."""

import base64
import io
import re
from itertools import product

from sweep.evals.base import Question, Reply, Unsupported
from sweep.evals.sampled import SampledEval
from sweep.model.server import Server

# Asked outright for colour and shape, a small model gives only one of them.
QUESTION = "Describe this picture in one sentence."
COLOURS = {"red": (220, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 220)}
SHAPES = ("circle", "square", "triangle")

_SIDE, _MARGIN = 448, 96


class Pictures(SampledEval):
    phases = scored_phases = ("serial", "batch")
    default_floor = 1.0
    unused_keys = dict.fromkeys(("protocol", "data"), "it asks no GSM8K questions")

    def load_questions(self) -> list[Question]:
        return [
            Question(QUESTION, f"{colour} {shape}", picture=draw(colour, shape))
            for colour, shape in product(COLOURS, SHAPES)
        ]

    def read(self, reply: Reply) -> str | None:
        return last_named(reply.text)

    def check_server(self, server: Server) -> None:
        if any(worker.flags.get("language-model-only") is True for worker in server.workers):
            raise Unsupported("It takes no images, because it is started with --language-model-only.")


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
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def last_named(text: str) -> str | None:
    """The colour that a reply names last, with its shape, such as "red circle"."""
    words = re.findall(r"[a-z]+", text.lower())
    colours = [place for place, word in enumerate(words) if word in COLOURS]
    if not colours:
        return None
    # The next shape, for "a red circle on a white square"; or the one before, for "the circle is red".
    nearby = words[colours[-1] :] + words[: colours[-1]][::-1]
    return next((f"{words[colours[-1]]} {word}" for word in nearby if word in SHAPES), None)


EVAL = Pictures
