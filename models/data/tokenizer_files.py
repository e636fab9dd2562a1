"""The files of a tokenizer, its chat templates and its stop tokens, in transformers' layout."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_metal_ops import files
from jax_metal_ops.models.data.text import read_text
from jax_metal_ops.models.data.tiktoken_model import kimi_definition
from jax_metal_ops.models.extra import require
from jax_metal_ops.models.hub import resolve_folder, wrong_folder_hint

# The text of each file, by its name.
Texts = Mapping[str, str]

DEFINITION = "tokenizer.json"
GENERATION = "generation_config.json"
_CONFIG = "tokenizer_config.json"
_TIKTOKEN = "tiktoken.model"
_NAMED_TEMPLATES = "additional_chat_templates"
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", f"{_NAMED_TEMPLATES}/*.jinja")
_SETTINGS = (_CONFIG, "special_tokens_map.json", *_TEMPLATE_FILES)
OWN_FILES = (DEFINITION, *_SETTINGS)
MODEL_FILES = ("config.json", GENERATION)
_OLD_GENERATION_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("max_new_tokens", "min_length", "num_beams", "no_repeat_ngram_size", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)


def read_checkpoint(name: files.AnyPath, revision: str | None) -> Texts:
    folder, texts = _read(name, revision, [*OWN_FILES, *MODEL_FILES, _TIKTOKEN])
    ranks = texts.pop(_TIKTOKEN, None)
    if DEFINITION in texts:
        return texts
    if ranks is None:
        hint = wrong_folder_hint(folder) or (
            ". If it has a tokenizer in an older format, load that in transformers and save it"
        )
        raise FileNotFoundError(f"{str(name)!r} has no {DEFINITION}{hint}")
    config = json_object(texts, _CONFIG)
    definition = kimi_definition(ranks, config)
    # A saved copy then needs none of the checkpoint's code.
    config.pop("auto_map", None)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return texts | {DEFINITION: json.dumps(definition), _CONFIG: json.dumps(config, indent=2)}


def read_adapter(name: files.AnyPath) -> Texts:
    return _read(name, None, [*OWN_FILES, GENERATION])[1]


def with_tokens_of(adapter: Texts, texts: Texts) -> Texts:
    """A trainer may add tokens in a model's spare rows, or name another `eos_token`."""
    config, new = config_of(texts), dict(texts)
    changed = {
        key: value
        for key, value in config_of(adapter).items()
        if key.endswith(("_token", "_tokens", "_tokens_decoder")) and value != config.get(key)
    }
    if changed:
        new[_CONFIG] = json.dumps(json_object(texts, _CONFIG) | changed, indent=2)
    return new | {DEFINITION: adapter.get(DEFINITION, texts[DEFINITION])}


def generation_of(texts: Texts) -> dict[str, Any]:
    """As in transformers, a checkpoint with no file for these settings has them in config.json."""
    if GENERATION in texts:
        return json_object(texts, GENERATION)
    model = json_object(texts, "config.json")
    return {key: model[key] for key in _OLD_GENERATION_KEYS if model.get(key) is not None}


def to_save(texts: Texts) -> Texts:
    """Less the model's config, and the paths that transformers notes of the machine it ran on."""
    saved = {name: text for name, text in texts.items() if name != "config.json"}
    config = json_object(texts, _CONFIG)
    kept = {key: v for key, v in config.items() if not key.endswith(("name_or_path", "_file"))}
    return saved if kept == config else saved | {_CONFIG: json.dumps(kept, indent=2)}


def json_object(texts: Texts, name: str) -> dict[str, Any]:
    try:
        value = json.loads(texts.get(name, "{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object")
    return value


def config_of(texts: Texts) -> dict[str, Any]:
    return json_object(texts, "special_tokens_map.json") | json_object(texts, _CONFIG)


def backend_of(definition: str, config: Mapping[str, Any]) -> Any:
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
        raise ValueError(f"{DEFINITION} is not a valid tokenizer: {error}") from None


def added_tokens_of(backend: Any) -> dict[int, Any]:
    is_new = hasattr(backend, "added_tokens")
    return dict(backend.added_tokens if is_new else backend.get_added_tokens_decoder())


def templates_of(texts: Texts) -> dict[str, str]:
    """By name. Template files take the place of the older entries in JSON files."""
    templates = {
        Path(name).stem if name.startswith(_NAMED_TEMPLATES) else "default": text
        for name, text in texts.items()
        if name.endswith(".jinja")
    }
    entry = (
        templates
        or config_of(texts).get("chat_template")
        or json_object(texts, "chat_template.json").get("chat_template")
        or {}
    )
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {item.get("name"): item.get("template") for item in entry}
    named = entry if isinstance(entry, dict) else {"default": entry}
    if not all(isinstance(source, str) for source in named.values()):
        raise ValueError("chat_template must be a string, or a list of names and templates")
    return named


def with_templates(texts: Texts, templates: Mapping[str, str]) -> Texts:
    """No older template is left for another tool to prefer."""
    new = {n: text for n, text in texts.items() if not any(map(Path(n).match, _TEMPLATE_FILES))}
    if (config := json_object(texts, _CONFIG)).pop("chat_template", None) is not None:
        new[_CONFIG] = json.dumps(config, indent=2)
    for name, source in templates.items():
        if not name or Path(str(name)).name != name:
            raise ValueError(f"a chat template's name must suit a file, got {name!r}")
        new[_TEMPLATE_FILES[0] if name == "default" else f"{_NAMED_TEMPLATES}/{name}.jinja"] = (
            source
        )
    return new


def named_tokens_of(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of `bos_token` and the like, which templates use."""
    extra = config.get("extra_special_tokens")
    entries = {**config, **(extra if isinstance(extra, dict) else {})}
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in entries.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def stops_of(texts: Texts, backend: Any) -> tuple[int, ...]:
    """The end-of-sequence ids that the tokenizer's, generation and model configs name."""
    eos = named_tokens_of(config_of(texts)).get("eos_token")
    stops = [eos and backend.token_to_id(eos)]
    model = json_object(texts, "config.json")
    for settings in (json_object(texts, GENERATION), model, model.get("text_config")):
        ids = settings.get("eos_token_id") if isinstance(settings, dict) else None
        stops += ids if isinstance(ids, list) else [ids]
    size = backend.get_vocab_size()
    return tuple(dict.fromkeys(id for id in stops if isinstance(id, int) and 0 <= id < size))


def _read(
    name: files.AnyPath, revision: str | None, patterns: list[str]
) -> tuple[Path, dict[str, str]]:
    folder = resolve_folder(name, revision, patterns)
    with files.reading(folder):
        paths = files.matching(folder, patterns)
        return folder, {path.as_posix(): read_text(folder / path) for path in paths}
