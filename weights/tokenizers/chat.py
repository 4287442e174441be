"""A model's chat template, which turns messages into text. A stranger wrote it, so it runs in a sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.nodes import Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ...models.errors import HeadwiseError
from ..files.hub import Source
from .special_tokens import spelling_of

TEMPLATE_FILE = "chat_template.jinja"
Messages = Sequence[Mapping[str, Any]]
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_END_MARK = "HEADWISE_END_OF_MESSAGE"


class _GenerationTag(Extension):
    """`{% generation %}` marks a reply for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012  (as Jinja declares it)

    def parse(self, parser: Parser) -> Scope:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PlainNamespace(Namespace):
    """Python would take an attribute such as `__html__` for a method of the object."""

    def __init__(self, /, *given: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*given, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja would print nothing for it, and go on."""
        raise SecurityError(f"access to {attribute!r} is unsafe")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    """With the settings and the functions that transformers gives a template."""
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = (
        lambda value, ensure_ascii=False, indent=None, separators=None, sort_keys=False: json.dumps(
            value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )
    )
    functions: dict[str, Callable[..., Any]] = {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
        "dict": lambda *given, **named: dict(*given, **named),
        "namespace": lambda *given, **named: _PlainNamespace(*given, **named),
    }
    return sandbox.from_string(source, globals=functions)


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]  # by the names under which a template knows them, such as bos_token

    @property
    def reads_date(self) -> bool:
        return "strftime_now" in self.source

    def on_its_own(self) -> str:
        """A template that needs no settings beside it, for a saved model, whose BOS may be another."""
        used = {name: token for name, token in self.special_tokens.items() if name in self.source}
        return "".join(f"{{% set {name} = {token!r} %}}\n" for name, token in used.items()) + self.source

    def render(
        self, messages: Messages, *, opens_reply: bool, continues: bool, variables: Mapping[str, Any]
    ) -> str:
        """With `continues`, the text ends where the last message does, without what would close it."""
        try:  # so that the template gets no object that has methods of its own
            turns, variables = json.loads(json.dumps([[dict(each) for each in messages], variables]))
        except (TypeError, ValueError) as error:
            raise HeadwiseError(f"a chat must hold only text, numbers, lists and dicts ({error})") from None
        turns = [{key: value for key, value in each.items() if value is not None} for each in turns]
        if continues:
            if not isinstance(last := turns[-1].get("content"), str):
                raise HeadwiseError("a message that is to be continued needs a text as its content")
            turns[-1]["content"] = f"{last}{_END_MARK} "
        known = {"tools": None, "documents": None, **self.special_tokens, **variables}
        try:
            text = _compiled(self.source).render(
                known | {"messages": turns, "add_generation_prompt": opens_reply}
            )
        except Exception as error:  # a template can fail in any way
            cause = (str(error).splitlines() or [type(error).__name__])[0][:300]
            verb = "was stopped" if isinstance(error, SecurityError) else "failed"
            raise HeadwiseError(f"the model's chat template {verb}: {cause}") from None
        if not continues:
            return text
        before, found, after = text.rpartition(_END_MARK)
        if not found:
            raise HeadwiseError(
                "the model's chat template leaves out the last message, so none can follow it"
            )
        return before if after.startswith(" ") else before.rstrip()  # as the template trims a message


def read_template(source: Source, settings: Mapping[str, Any]) -> ChatTemplate | None:
    """From its own file, or else from `settings`, which are `tokenizer_config.json`."""
    text = settings.get("chat_template")
    if source.has(TEMPLATE_FILE):
        try:
            text = source.path(TEMPLATE_FILE).read_text("utf-8-sig")
        except UnicodeError:
            raise HeadwiseError(f"{source.name}: {TEMPLATE_FILE} is not in UTF-8") from None
    elif isinstance(text, list):
        named = {each.get("name"): each.get("template") for each in text if isinstance(each, dict)}
        text = named.get("default")
    if not isinstance(text, str):
        return None
    roles = (f"{role}_token" for role in _ROLES)
    return ChatTemplate(text, {name: spelling_of(settings[name]) for name in roles if settings.get(name)})
