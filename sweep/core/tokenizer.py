"""Loads a model's tokenizer and chat template without the transformers library."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from sweep.core.errors import Failure, Status
from sweep.core.files import read_text

_OWN_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_OTHER_VOCABULARIES = ("tiktoken.model", "tokenizer.model", "tekken.json", "vocab.json")  # unreadable here
FILES = (*_OWN_FILES, *_OTHER_VOCABULARIES)
_COMMON_WORDS = """
    the of and to in is that for it as was with be by on not he this are or his from at which but have an had
    they you were their one all we can her has there been if more when will would who so no out up into do
    any your what some about them than its only other new could time these two may then first my now such
    like our over man me even most made after also did many before must through back years where much way
    well down should because each just those people how too little state good very make world still own see
    men work long get here between both life being under never day same another know while last might us
    great old year off come since against go came right used take three house use during without again place
    around home small found thought went say part once general high upon school every does got left number
    course war until always away something fact though water less public put think almost hand enough far
    took head yet system better set told nothing night end why called find going look asked later point next
"""
_COMMON_IDS = range(1_000, 20_000)  # past the control tokens with which a vocabulary may begin
Messages = Sequence[tuple[str, str]]  # each is a role and its content


def chat_turns(messages: Messages) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in messages]


class Tokenizer:
    is_exact = True  # it counts any text as the server does

    def __init__(self, name: str, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.name, self.backend, self.config = name, backend, config

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer":
        vocabulary, settings, template, template_json = (folder / name for name in _OWN_FILES)
        if not vocabulary.exists() and any((folder / name).exists() for name in _OTHER_VOCABULARIES):
            return CommonWords(str(folder))
        try:
            backend = tokenizers.Tokenizer.from_str(read_text(vocabulary))
            config: dict[str, Any] = {}
            for path in (template_json, settings):
                config |= json.loads(path.read_bytes()) if path.exists() else {}
            if template.exists():
                config["chat_template"] = read_text(template)
        except Exception as error:  # tokenizers raises nothing narrower
            message = f"Cannot load a tokenizer.json from {folder}: {error}"
            raise Failure(Status.SETUP_FAILED, message) from None
        return cls(str(folder), backend, config)

    @classmethod
    def toy(cls) -> "Tokenizer":
        """Returns a tokenizer that counts each word as one token, as the stand-in server does."""
        letters = "abcdefghijklmnopqrstuvwxyz"
        words = ["?", "the", *(first + second for first in letters for second in letters)]
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"
        return cls("toy", _one_token_a_word(words), {"chat_template": template})

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """With `special`, adds any start token, as a server does when it reads a completions prompt."""
        ids: list[int] = self.backend.encode(text, add_special_tokens=special).ids
        return ids

    @cached_property
    def ordinary_ids(self) -> list[int]:
        """The vocabulary without its added tokens, such as the one that ends a reply."""
        added = self.backend.get_added_tokens_decoder()
        return sorted(set(range(self.backend.get_vocab_size(with_added_tokens=False))) - set(added))

    @property
    def has_template(self) -> bool:
        """Some models, such as DeepSeek-V4, have their chat format in the engine's code."""
        return bool(self.config.get("chat_template"))

    @property
    def template_tokens(self) -> int:
        """How many tokens the chat template puts around one message."""
        return len(self.encode(self.chat([("user", "")]))) if self.has_template else 0

    def chat(self, messages: Messages) -> str:
        """Applies the chat template, which ends where the assistant's reply begins."""
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self.config.items()
            if name.endswith("_token")
        }
        template = self._template
        try:
            return str(template.render(messages=chat_turns(messages), add_generation_prompt=True, **special))
        except Exception as error:  # a template can raise anything
            raise Failure(Status.BAD_PROMPTS, f"The chat template of {self.name} failed: {error}") from None

    @cached_property
    def _template(self) -> Any:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        source = self.config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            message = (
                f"No chat template can be read from {self.name}. Use prompt_format=text and load.api=chat."
            )
            raise Failure(Status.BAD_PROMPTS, message)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        # transformers adds a `generation` block, which only marks text for training.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
        try:
            return environment.from_string(source)
        except TemplateError as error:
            message = f"Cannot read the chat template of {self.name}: {error}"
            raise Failure(Status.BAD_PROMPTS, message) from None


class CommonWords(Tokenizer):
    """Stands in for a tokenizer that has no tokenizer.json, such as Kimi's.

    It knows only English words that are one token in any large vocabulary. That is enough to make random
    prompts, and the server counts all others.
    """

    is_exact = False

    def __init__(self, name: str) -> None:
        words = ["?", *_COMMON_WORDS.split()]
        super().__init__(name, _one_token_a_word(words, _COMMON_IDS.start), {})

    @cached_property
    def ordinary_ids(self) -> list[int]:
        return list(_COMMON_IDS)


def _one_token_a_word(words: Sequence[str], first_id: int = 0) -> tokenizers.Tokenizer:
    """The first word stands for any that is not in the list."""
    ids = {word: index for index, word in enumerate(words, first_id)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token=words[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return backend
