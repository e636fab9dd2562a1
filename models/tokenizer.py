"""Text and conversations to token ids and back, from the files that transformers writes."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_metal_ops.models._extra import require
from jax_metal_ops.models._replace import replace_files
from jax_metal_ops.models.chat_template import (
    Message,
    Render,
    assistant_spans,
    check_nothing_is_dropped,
    renderer,
    shared_length,
)
from jax_metal_ops.models.checkpoints.source import resolve_folder, wrong_folder_hint
from jax_metal_ops.models.messages import as_text, plain_messages, plain_tools
from jax_metal_ops.models.text import read_text

_NAMED_TEMPLATES = "additional_chat_templates"
_OWN_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{_NAMED_TEMPLATES}/*.jinja",
)
_MODEL_FILES = ("config.json", "generation_config.json")


def load_tokenizer(
    folder_or_hub_id: str | os.PathLike[str], revision: str | None = None
) -> "Tokenizer":
    """The tokenizer of a checkpoint. From the hub, it downloads no weights."""
    patterns = [*_OWN_FILES, *_MODEL_FILES]
    folder = resolve_folder(folder_or_hub_id, revision, patterns)
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    files = {path.relative_to(folder).as_posix(): read_text(path) for path in paths}
    where = repr(os.fspath(folder_or_hub_id))
    if "tokenizer.json" not in files:
        hint = wrong_folder_hint(folder) or (
            ". If it has a tokenizer in an older format, load that in transformers and save it"
        )
        raise FileNotFoundError(f"{where} has no tokenizer.json{hint}")
    try:
        return Tokenizer(files)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def byte_tokenizer() -> "Tokenizer":
    """The tokenizer of a byte-level model: a token's id is its byte of UTF-8."""
    # The format spells each byte as a printable character.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(spare)): byte for byte in range(256)}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {**step, "use_regex": False},
        "decoder": {**step, "use_regex": False},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    return Tokenizer(
        {"tokenizer.json": json.dumps(definition), "tokenizer_config.json": json.dumps(config)}
    )


class Tokenizer:
    """Made by `load_tokenizer` or `byte_tokenizer`, from the text of each file by its name.

    Attributes:
        vocab_size: the number of tokens. A model may have more rows than this.
        eos_token: the id that ends a document, or None.
        stop_tokens: every id that ends a reply, by the tokenizer's, model's and generation configs.
    """

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = dict(files)
        config = _json(files, "special_tokens_map.json") | _json(files, "tokenizer_config.json")
        self._backend = _backend(files["tokenizer.json"], config)
        self._templates = _templates(files, config)
        self._named_tokens = _named_tokens(config)
        self.vocab_size: int = self._backend.get_vocab_size()

        eos = self._named_tokens.get("eos_token")
        stops = [eos and self._backend.token_to_id(eos)]
        model = _json(files, "config.json")
        for settings in (_json(files, "generation_config.json"), model, model.get("text_config")):
            ids = (settings or {}).get("eos_token_id")
            stops += ids if isinstance(ids, list) else [ids]
        known = (id for id in stops if isinstance(id, int) and 0 <= id < self.vocab_size)
        self.stop_tokens: tuple[int, ...] = tuple(dict.fromkeys(known))
        self.eos_token = self.stop_tokens[0] if self.stop_tokens else None

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds those that the tokenizer puts round any text, such as BOS."""
        if not isinstance(text, str):
            raise TypeError(f"encode: text must be a string, got {type(text).__name__}")
        text = as_text("the text", text)
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The ids of a model's spare rows, past `vocab_size`, have no text."""
        known = [id for id in map(int, ids) if id < self.vocab_size]
        if min(known, default=0) < 0:
            raise ValueError(f"decode: ids must not be negative, got {min(known)}")
        return str(self._backend.decode(known, skip_special_tokens=skip_special_tokens))

    def stream_decoder(self, *, skip_special_tokens: bool = False) -> Callable[[int | None], str]:
        """A function from each next token id to the text that it completes, which may be "".

        Bytes that are not yet a character are held back. None ends the stream and gives them up.
        """
        # A token's text can depend on the one before, so the window starts with finished tokens.
        window: list[int] = []
        finished = shown = 0

        def step(token: int | None) -> str:
            nonlocal finished, shown
            if token is not None:
                window.append(int(token))
            text = self.decode(window, skip_special_tokens=skip_special_tokens)
            whole = text if token is None else text.rstrip("\ufffd")
            new = whole[shown:]
            shown += len(new)
            if new and whole == text:
                del window[:finished]
                finished = len(window)
                shown = len(self.decode(window, skip_special_tokens=skip_special_tokens))
            return new

        return step

    def render_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str:
        """The text that `encode_chat` encodes."""
        messages = plain_messages(messages)
        return self._renderer(messages, tools, variables)(messages, add_generation_prompt)

    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> tuple[list[int], list[int]]:
        """A conversation's ids, and a mask that is 1 on the assistant's turns and 0 elsewhere.

        A turn runs from after its header through its end-of-turn token.

        Args:
            messages: each with a `role` and `content`. A `weight` of 0 leaves a turn unmarked.
            tools: the JSON schemas of the functions that the assistant may call.
            add_generation_prompt: end with the header of the assistant's next turn.
            variables: for the template, such as `enable_thinking=False`.
        """
        messages = plain_messages(messages)
        render = self._renderer(messages, tools, variables)
        text = render(messages, add_generation_prompt)
        check_nothing_is_dropped(render, messages, text)
        ids = self.encode(text, add_special_tokens=False)
        spans = assistant_spans(
            render,
            messages,
            render(messages, False) if add_generation_prompt else text,
            [self.decode([id]) for id in self.stop_tokens],
        )
        return ids, self._mask(text, ids, spans)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Replaces the tokenizer in `folder`. `load_tokenizer` and transformers read the files."""
        folder = Path(folder).expanduser()
        files = {name: text for name, text in self._files.items() if name not in _MODEL_FILES}
        generation = "generation_config.json"
        if self.stop_tokens and not (folder / generation).exists():
            settings = _json(self._files, generation) | {"eos_token_id": self.stop_tokens}
            files[generation] = json.dumps(settings, indent=2)
        # Another tokenizer's template would take the place of this one's.
        present = {path for pattern in _OWN_FILES for path in folder.glob(pattern)}
        stale = present - {folder / name for name in files}
        contents = {name: text.encode() for name, text in files.items()}
        replace_files(folder, contents, key="tokenizer.json", stale=stale)

    def _renderer(
        self, messages: Sequence[Message], tools: Any, variables: Mapping[str, Any]
    ) -> Render:
        tools = plain_tools(tools)
        source = (tools and self._templates.get("tool_use")) or self._templates.get("default")
        if not source:
            which = "default " if self._templates else ""
            raise ValueError(f"the tokenizer has no {which}chat template, which messages need")
        calls = any("tool_calls" in message for message in messages)
        for name, given in (("tools", tools), ("tool_calls", calls)):
            if given and name not in source:
                raise ValueError(f"the chat template has no place for {name}, and would drop them")
        defaults = {**self._named_tokens, "tools": tools, "documents": None}
        return renderer(source, {**defaults, **variables})

    def _mask(self, text: str, ids: list[int], spans: list[tuple[int, int]]) -> list[int]:
        """Marks the tokens that overlap the spans. `tokenizers` gives no offsets from 1.0 on."""
        mask = [0] * len(ids)
        # No token crosses a stop token, so the text before the last one need not be encoded again.
        character = token = 0
        for start, end in spans:
            before = self.encode(text[character:start], add_special_tokens=False)
            through = self.encode(text[character:end], add_special_tokens=False)
            first = token + shared_length(before, ids[token : token + len(before)])
            last = token + shared_length(through, ids[token : token + len(through)])
            if last < token + len(through):
                last = min(last + 1, len(ids))
            elif through and through[-1] in self.stop_tokens:
                stop = self.decode(through[-1:])
                if text.endswith(stop, 0, end):
                    character, token = end - len(stop), last - 1
            mask[first:last] = [1] * (last - first)
        return mask


def _json(files: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        value = json.loads(files.get(name, "{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object")
    return value


def _backend(definition: str, config: Mapping[str, Any]) -> Any:
    """Works on `tokenizers` 1.x, and on 0.x, which transformers installs."""
    tokenizers = require("tokenizers")
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
        # Some checkpoints list their newest tokens only in the config.
        added = config.get("added_tokens_decoder") or {}
        for _, token in sorted(added.items(), key=lambda entry: int(entry[0])):
            flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
            options = {flag: token[flag] for flag in flags if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
        # A file may ask for truncation and padding, which would change texts silently.
        if hasattr(backend, "compile"):
            backend.truncation = backend.padding = None
            return backend.compile()
        backend.no_truncation()
        backend.no_padding()
        return backend
    except Exception as error:  # 0.x raises nothing narrower.
        raise ValueError(f"tokenizer.json is not a valid tokenizer: {error}") from None


def _templates(files: Mapping[str, str], config: Mapping[str, Any]) -> dict[str, str]:
    """By name. Template files take the place of the older entries in JSON files."""
    templates = {
        Path(name).stem if name.startswith(_NAMED_TEMPLATES) else "default": text
        for name, text in files.items()
        if name.endswith(".jinja")
    }
    entry = (
        templates
        or config.get("chat_template")
        or _json(files, "chat_template.json").get("chat_template")
        or {}
    )
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {item.get("name"): item.get("template") for item in entry}
    named = entry if isinstance(entry, dict) else {"default": entry}
    if not all(isinstance(source, str) for source in named.values()):
        raise ValueError("chat_template must be a string, or a list of names and templates")
    return named


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of `bos_token` and the like, which templates use."""
    extra = config.get("extra_special_tokens")
    entries = {**config, **(extra if isinstance(extra, dict) else {})}
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in entries.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}
