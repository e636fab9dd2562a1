"""`jax-metal-ops chat`: a streaming conversation in the terminal."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax_metal_ops.cli import _running, _sampling, _template
from jax_metal_ops.cli._answer import print_answer, trained_context
from jax_metal_ops.cli._terminal import for_terminal
from jax_metal_ops.cli.usage import (
    INFERENCE_DTYPE,
    UsageError,
    add_implementation_flag,
    add_model_flags,
    inference_dtype,
    positive_int,
)
from jax_metal_ops.models import Engine, HybridLM, Tokenizer, load_pretrained, load_tokenizer
from jax_metal_ops.models.data.messages import Conversation
from jax_metal_ops.models.data.spans import shared_length
from jax_metal_ops.models.engine.sampling import checked_params
from jax_metal_ops.models.training.processes import deferring_interrupts
from jax_metal_ops.nn.settings import Settings
from jax_metal_ops.testing.compare import BOUNDS

_NEW_TOKENS, _CONTEXT = 2048, 8192
# Dropping a turn loses the whole prefix, so enough are dropped that it happens seldom.
_KEPT_SHARE = 0.75
_Messages = list[dict[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_flags(parser)
    add("--adapter", metavar="FOLDER", help="a LoRA adapter to load on top")
    about = "decode speculatively, from a smaller model with the same tokenizer or from the text"
    add("--draft", metavar="MODEL|ngram", help=about)
    add("--system", metavar="TEXT", help="a system message")
    about = f"the context, in tokens (default: the model's, up to {_CONTEXT:,})"
    add("--max-length", type=positive_int, metavar="N", help=about)
    add("--dtype", choices=BOUNDS, help=INFERENCE_DTYPE)
    add_implementation_flag(parser)
    _sampling.add_flags(parser, _NEW_TOKENS)
    _template.add_flags(parser)


@dataclass
class _Chat:
    engine: Engine
    tokenizer: Tokenizer
    context: int
    options: dict[str, Any]
    stops: Sequence[str]
    system: _Messages
    turns: _Messages = field(default_factory=list)
    answers: int = 0

    def reply_to(self, text: str) -> None:
        question = {"role": "user", "content": text}
        # The whole conversation is not checked, since it holds whatever the model has said.
        self.tokenizer.encode_chat([*self.system, question], add_generation_prompt=True)
        turns = self._fitted([*self.turns, question])
        ids, said, start = self._ids(turns), list[str](), time.perf_counter()
        # A template may rewrite the end of this prompt next time, so a snapshot goes before it.
        later = self._ids([*turns, {"role": "assistant", "content": "a"}, question])
        shared = shared_length(ids, later)
        prefixes = [ids[: shared + 1]] if 0 < shared < len(ids) - 1 else []
        requests = [self.engine.submit(prefix, max_new_tokens=0) for prefix in prefixes]
        limit = min(self.options["max_new_tokens"], self.context - len(ids))
        seed = (self.options["seed"] + self.answers) % 2**32
        options: dict[str, Any] = self.options | {"max_new_tokens": limit, "seed": seed}
        requests.append(answer := self.engine.submit(ids, **options))
        self.answers += 1

        def tokens() -> Iterator[int]:
            while not answer.done and not interrupted.is_set():
                count = len(answer.tokens)
                self.engine.step()
                yield from answer.tokens[count:]

        try:
            with deferring_interrupts() as interrupted:
                print_answer(tokens(), self.tokenizer, self.stops, said)
        finally:
            print(flush=True)
            for request in requests:
                self.engine.cancel(request)
            if any(said) or answer.tokens:
                self.turns = [*turns, {"role": "assistant", "content": "".join(said)}]
        is_cut = len(answer.tokens) == limit and answer.tokens[-1] not in options["stop_tokens"]
        ending = ", interrupted" if interrupted.is_set() else ", cut at the limit" * is_cut
        _tell(
            f"{len(ids):,} prompt tokens ({requests[0].reused_tokens:,} reused), "
            f"{len(answer.tokens):,} new in {time.perf_counter() - start:.1f} s{ending}"
        )

    def _ids(self, turns: _Messages) -> list[int]:
        return self.tokenizer.chat.prompt_ids(Conversation([*self.system, *turns]))

    def _fitted(self, turns: _Messages) -> _Messages:
        """Without the oldest, if the conversation leaves too little room for an answer."""
        room = self.context - min(self.options["max_new_tokens"], self.context // 4 or 1)
        if (alone := len(self._ids(turns[-1:]))) >= self.context:
            raise ValueError(
                f"that takes {alone:,} tokens, and the context has {self.context:,}: shorten it, "
                "or raise --max-length"
            )
        if len(turns) == 1 or len(self._ids(turns)) <= room:
            return turns
        starts = range(2, len(turns) - 1, 2)
        fitting = (n for n in starts if len(self._ids(turns[n:])) <= _KEPT_SHARE * room)
        count = next(fitting, len(turns) - 1)
        _tell(f"dropped the {count} oldest turns, to fit the context of {self.context:,} tokens")
        return turns[count:]


def _tell(text: str) -> None:
    print(f"[{for_terminal(text, 'utf-8')}]", file=sys.stderr, flush=True)


def _load_draft(name: str | None, tokenizer: Tokenizer, dtype: str) -> HybridLM | str | None:
    if name is None or name == "ngram":
        return name
    its = load_tokenizer(name)
    # An instructed model may have named some of its base's spare tokens.
    ids = range(min(its.vocab_size, tokenizer.vocab_size))
    if sum(its.decode([id]) != tokenizer.decode([id]) for id in ids) > len(ids) // 100:
        raise UsageError(f"--draft {name!r} has another tokenizer than the model")
    return load_pretrained(name, dtype)


def _start(arguments: argparse.Namespace, implementation: str) -> _Chat:
    tokenizer = _template.load(arguments)
    if not tokenizer.has_chat_template:
        raise UsageError("this model has no chat template: give --chat-template, or use `generate`")
    options, stops = _sampling.chosen(arguments, tokenizer.generation_config, _NEW_TOKENS)
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
    checked_params(Settings("chat"), *map(options.get, names))
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    tokenizer.encode_chat([*system, {"role": "user", "content": "a"}], add_generation_prompt=True)
    dtype = inference_dtype(arguments.dtype, implementation)
    draft = _load_draft(arguments.draft, tokenizer, dtype)
    model = load_pretrained(arguments.model, dtype, arguments.adapter, arguments.revision)
    context = arguments.max_length or min(trained_context(model) or _CONTEXT, _CONTEXT)
    engine = Engine(model, max_batch=1, max_length=context, draft=draft)
    _tell(f"on {implementation} in {model.embed.dtype}, {_sampling.described(options)}")
    options["stop_tokens"] = tokenizer.stop_tokens
    return _Chat(engine, tokenizer, context, options, stops, system)


def run(arguments: argparse.Namespace) -> int:
    implementation, device = _running.choose_device(arguments)
    with _running.running_on(device, arguments.implementation):
        try:
            chat = _start(arguments, implementation)
        except TypeError as error:
            raise UsageError(str(error)) from None
        if is_terminal := sys.stdin.isatty():
            # Importing it gives `input` line editing and a history.
            import readline  # noqa: F401

            _tell("Ctrl-C stops an answer, and Ctrl-D ends the chat")
        status = 0
        while True:
            try:
                if (text := input("> " * is_terminal)).strip():
                    chat.reply_to(text)
            except EOFError:
                print(end="\n" * is_terminal)
                return 0 if is_terminal else status
            except KeyboardInterrupt:
                if not is_terminal:
                    raise
                print()
            except (FloatingPointError, ValueError) as error:
                _tell(str(error))
                status = 1
