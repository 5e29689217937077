import itertools
import json
import signal
from types import SimpleNamespace

import msgspec
import pyarrow.parquet as pq
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from sweep import model as values
from sweep.analysis.validity import validity_columns
from sweep.cli.main import main
from sweep.core.target import Target
from sweep.core.tokenizer import Tokenizer
from sweep.measure.measurer import Measurer
from sweep.runtimes.base import Launch
from sweep.runtimes.staging import Staged
from sweep.serve.deployment import Front
from tests.load.loads import random_load
from tests.load.server import Server

TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}assistant:"


class Vocabulary:
    """A tokenizer's folder, and how a server that uses it counts a request's prompt."""

    def __init__(self, backend, folder):
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<s>", "</s>"])
        first = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=first)
        backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
        self.backend, self.folder, self.tokenizer = backend, folder, Tokenizer.from_folder(folder)

    def ids(self, request):
        if "messages" in request:
            turns = "".join(f"{turn['role']}: {turn['content'].strip()}</s>" for turn in request["messages"])
            return self.backend.encode(f"<s>{turns}assistant:", add_special_tokens=False).ids
        prompt = msgspec.json.decode(msgspec.json.encode(request["prompt"]))  # as it is sent
        return self.backend.encode(prompt).ids if isinstance(prompt, str) else prompt

    def count(self, request):
        return len(self.ids(request))


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    """Byte-level BPE with whole words, as most models have."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = "the the " + " ".join(map("".join, itertools.product("bdfgklmn", "aeiou", "prstvz")))
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([text], trainer)
    return Vocabulary(backend, tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="session")
def no_words(tmp_path_factory):
    """As is made up for dummy weights: with no merges, a token's text encodes as several others."""
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġw{number}" for number in range(2000))]
    backend = tokenizers.Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return Vocabulary(backend, tmp_path_factory.mktemp("no_words"))


@pytest.fixture
def serve(words):
    servers = []

    def start(*scripts, kind=Server, **settings):
        servers.append(kind(words.count, *scripts, **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def measure(words):
    """Measures one point, without the planner or the store. Other arguments go to `random_load`."""

    def run(server, isl=32, osl=8, stall_s=20, engine=None, **given):
        defaults = {"num_requests": 2, "concurrency": 1, "prompt_format": "ids"}
        load = random_load((isl, isl), (osl, osl), **defaults | given)
        point = values.Point(
            values.Server("model", "words", url=server.url), load, "fixed", isl, osl, "row", "series", ("a",)
        )
        launch = Launch("client", point.server.runtime, ())
        front = Front(Target(server.url, "model"), engine and engine.name, Staged(None, words.folder), launch)
        with Measurer(front, values.Timeouts(stall_s=stall_s), environ={}) as measurer:
            result = measurer.measure(point, context=None)
        row = result.row | validity_columns(result.row, result.flaws)
        return row, result.details and result.details.to_pylist()

    return run


@pytest.fixture
def command(words, tmp_path, monkeypatch):
    """The arguments of a small run. Overrides replace those of the same name."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def arguments(url, *overrides):
        usual = [
            "isl=32",
            "osl=4",
            "concurrency=2",
            "warmup_requests=0",
            f"results_dir={tmp_path / 'results'}",
        ]
        named = {word.partition("=")[0]: word for word in (*usual, *overrides)}
        return ["+exp=endpoint", f"url={url}", f"tokenizer={words.folder}", *named.values()]

    return arguments


@pytest.fixture
def sweep(command, tmp_path, capsys):
    """Runs the whole command in this process."""

    def run(url, *overrides):
        status, folder = main(command(url, *overrides)), tmp_path / "results"
        points, requests = (
            pq.read_table(path).to_pylist(maps_as_pydicts="strict") if path.exists() else []
            for path in (folder / "points.parquet", folder / "requests")
        )
        output = "".join(capsys.readouterr())
        return SimpleNamespace(status=status, points=points, requests=requests, output=output, folder=folder)

    on_terminate = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_terminate)
