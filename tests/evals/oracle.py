"""Works out the right reply from a request alone, as a model has to."""

import base64
import io
import re

from PIL import Image, ImageChops

from sweep.evals.image import COLOURS

# The worked examples look the same, so only a problem with an open answer counts.
OPEN_PROBLEM = re.compile(r"A rack holds (\d+) nodes with (\d+) GPUs each\..*\n(?:.*\n)?Answer:\Z")
COVERED = {"circle": 0.785, "square": 1.0, "triangle": 0.5}  # of the shape's bounding box


def answer(request):
    content = request["prompt"] if "prompt" in request else request["messages"][-1]["content"]
    if isinstance(content, list):
        return recognise(content[0]["image_url"]["url"])
    if problem := OPEN_PROBLEM.search(content):
        gpus = int(problem[1]) * int(problem[2])
        return f"It holds {problem[1]} * {problem[2]} = {gpus} GPUs.\n#### {gpus}"
    return "Yes."


def recognise(url):
    picture = Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/png;base64,"))))
    drawn = picture.crop(ImageChops.invert(picture).getbbox())
    pixels = {rgb: count for count, rgb in drawn.getcolors()}
    colour = next(name for name, rgb in COLOURS.items() if rgb in pixels)
    covered = pixels[COLOURS[colour]] / (drawn.width * drawn.height)
    return f"{colour} {min(COVERED, key=lambda shape: abs(COVERED[shape] - covered))}"
