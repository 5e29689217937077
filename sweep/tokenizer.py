"""Loads a model's tokenizer and chat template without the transformers library."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from sweep.errors import Failure
from sweep.status import Status

FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
Messages = Sequence[tuple[str, str]]  # each is a role and its content


def chat_turns(messages: Messages) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in messages]


class Tokenizer:
    def __init__(self, name: str, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.name, self.backend, self.config = name, backend, config

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer":
        vocabulary, settings, template, template_json = (folder / name for name in FILES)
        try:
            backend = tokenizers.Tokenizer.from_str(vocabulary.read_text(encoding="utf-8-sig"))
            config: dict[str, Any] = {}
            for path in (template_json, settings):
                config |= json.loads(path.read_bytes()) if path.exists() else {}
            if template.exists():
                config["chat_template"] = template.read_text(encoding="utf-8-sig")
        except Exception as error:  # tokenizers raises nothing narrower
            message = f"Cannot load a tokenizer.json from {folder}: {error}"
            raise Failure(Status.SETUP_FAILED, message) from None
        return cls(str(folder), backend, config)

    @classmethod
    def toy(cls) -> "Tokenizer":
        """Returns a tokenizer that counts each word as one token, as the stand-in server does."""
        letters = "abcdefghijklmnopqrstuvwxyz"
        words = ["?", "the", *(first + second for first in letters for second in letters)]
        model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?")
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"
        return cls("toy", backend, {"chat_template": template})

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """With `special`, adds any start token, as a server does when it reads a completions prompt."""
        ids: list[int] = self.backend.encode(text, add_special_tokens=special).ids
        return ids

    @cached_property
    def ordinary_ids(self) -> list[int]:
        """The vocabulary without its added tokens, such as the one that ends a reply."""
        added = self.backend.get_added_tokens_decoder()
        return sorted(set(range(self.backend.get_vocab_size(with_added_tokens=False))) - set(added))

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
            raise Failure(Status.BAD_PROMPTS, f"The tokenizer in {self.name} has no chat template.")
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
