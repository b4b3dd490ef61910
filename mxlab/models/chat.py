"""A model's chat templates, rendered in a sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

import jinja2
import jinja2.sandbox
import tokenizers
from gguf import TokenType

from mxlab.errors import InputError
from mxlab.models import special_tokens
from mxlab.models.model import Model
from mxlab.models.special_tokens import side_file

TEMPLATES = "additional_chat_templates"


def templates(model: Model) -> dict[str, str]:
    """By name. As in transformers, files of their own outrank the tokenizer's settings."""
    if model.path.is_file():
        given = model.metadata.get("tokenizer.chat_template")
        return {"default": given} if isinstance(given, str) else {}
    paths = {path.stem: path for path in sorted((model.path / TEMPLATES).glob("*.jinja"))}
    paths |= {"default": path} if (path := model.path / "chat_template.jinja").is_file() else {}
    if paths:
        return {name: path.read_text("utf-8", "replace") for name, path in paths.items()}
    given = side_file(model, "tokenizer_config.json").get("chat_template")
    given = given or side_file(model, "chat_template.json").get("chat_template")
    if isinstance(given, list):
        given = {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: template for name, template in named.items() if isinstance(template, str)}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Chat:
    """For a model that has a default template."""

    def __init__(self, model: Model) -> None:
        self.model, self.template = model, templates(model)["default"]
        self.tokenizer = tokenizers.Tokenizer.from_str(model.tokenizer.to_str())
        marked = (model.metadata.get(f"tokenizer.ggml.{key}", ()) for key in ("tokens", "token_type"))
        self.tokenizer.add_special_tokens(
            [token for token, mark in zip(*marked, strict=False) if mark == TokenType.CONTROL]
        )

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        ids = {role: special_tokens.named_ids(self.model, role) for role in ("bos", "eos")}
        names = {f"{role}_token": self.tokenizer.id_to_token(own[0]) for role, own in ids.items() if own}
        # A fixed date, so that the same seed gives the same text on any day.
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.datetime(2025, 1, 1).strftime}
        # transformers' own tag only marks the assistant's text.
        return sandbox.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", self.template), helpers | names)

    def prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The tokens after which the assistant answers."""
        try:
            text = self._compiled.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template of {self.model.name} fails: {error}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)
