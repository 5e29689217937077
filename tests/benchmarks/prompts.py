"""How long 2,560 prompts of 8,192 tokens take to make. A case of the load_generator benchmark."""

import time
from contextlib import closing
from functools import partial
from statistics import median

from sweep.core.tokenizer import Tokenizer
from sweep.load.sources import Spool
from sweep.workloads.requests import RequestMaker, encode_request
from tests.load.loads import random_load

MAX_SECONDS = {"ids": 2, "text": 20}


def seconds_to_make(folder, prompt_format):
    """From loading the tokenizer to the last encoded request."""
    load = random_load(
        (8192, 8192), (256, 256), num_requests=2560, concurrency=256, prompt_format=prompt_format
    )
    began = time.monotonic()
    maker = RequestMaker(load, 0, Tokenizer.from_folder(folder))
    with closing(Spool(partial(encode_request, settings=load.settings, model="model"))) as spool:
        spool.add(maker.timed())
        return time.monotonic() - began


def prompt_making(options, targets):
    print(f"\n2,560 prompts of 8,192 tokens: median of {options.runs}\n")
    for prompt_format, limit in MAX_SECONDS.items():
        seconds = median(seconds_to_make(options.tokenizer, prompt_format) for _ in range(options.runs))
        targets.check(f"as {prompt_format} they take {seconds:.2f} s; at most {limit}", seconds <= limit)
