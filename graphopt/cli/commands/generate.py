"""Continues a text with a language model."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from graphopt import progress
from graphopt.cli.common import Reply, compiled
from graphopt.cli.ranks import from_first_rank, on_every_rank
from graphopt.errors import GraphoptError, UnsupportedError, about, cause, printable, quote
from graphopt.generation.chat import rendered
from graphopt.generation.decoding import prompts_of
from graphopt.generation.folder import ModelFolder
from graphopt.generation.sampling import Sampling
from graphopt.notation import counted
from graphopt.program import decoder_of, within_context

_DECODED_CONTEXT = 16
_SAMPLING: dict[str, Any] = {
    "temperature": 0.0,
    "top_k": None,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
}


def main(arguments: Namespace) -> Reply:
    writer = on_every_rank(arguments, partial(_Writer, arguments))
    if arguments.prompt is not None:
        return Reply("", writer.answer(arguments.prompt), is_receipt=True)
    answers = []
    while (line := from_first_rank(arguments, _next_message)) is not None:
        answers += [writer.answer(line)] if line.strip() else []
    return Reply("", {"answers": answers}, is_receipt=True)


def _next_message() -> str | None:
    progress.report("")
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return line.rstrip("\r\n") if (line := sys.stdin.readline()) else None


class _Writer:
    """This continues texts with one model. In a conversation, it keeps the cache between turns."""

    def __init__(self, arguments: Namespace) -> None:
        if arguments.prompt is None and not arguments.chat:
            raise GraphoptError("give a --prompt, or --chat for a conversation")
        self._arguments, self._messages = arguments, list[dict[str, str]]()
        given, model = arguments.model, arguments.model
        with about(given):
            if not given.exists():
                raise GraphoptError("there is no such file or folder")
            if given.is_dir() and not (model := _model_in(given)):
                raise GraphoptError("the folder has no ONNX model")
        home = given if given.is_dir() else given.parent
        path = arguments.tokenizer or home
        self._tokenizer = _tokenizer(path := path / "tokenizer.json" if path.is_dir() else path)
        self._folder = folder = ModelFolder(path.parent)
        self._template = folder.template if arguments.chat else None
        ends = (
            self._tokenizer.token_to_id(x) if isinstance(x, str) else x for x in folder.end_tokens()
        )
        self._stop = [_token(self._tokenizer, name) for name in arguments.stop]
        self._stop = self._stop or [x for x in ends if x is not None]
        # A model's file with a bare prompt is continued greedily, whatever lies beside it.
        usual = folder.sampling() if arguments.chat or given.is_dir() else {}
        asked = {name: x for name in _SAMPLING if (x := getattr(arguments, name)) is not None}
        self._sampling = Sampling(**(_SAMPLING | usual | asked))
        with about(model):
            program = compiled(arguments, model)
            self._decoder = decoder_of(within_context(program, folder.context()), {})
        self._backend, self._decoder.remembers = program.backend, arguments.chat

    def answer(self, words: str) -> dict[str, Any]:
        arguments, tokenizer, stop = self._arguments, self._tokenizer, self._stop
        if self._template is not None:
            self._messages.append({"role": "user", "content": words})
            with about(self._folder.path):
                words = rendered(self._template, self._messages, self._folder.special_tokens())
        # A template writes the special tokens itself.
        prompt = tokenizer.encode(words, add_special_tokens=self._template is None).ids
        tokens, shown, times = list[int](), "", [time.perf_counter()]
        with about(arguments.model):
            progress.report("generating")
            seed = arguments.peers.seed(arguments.seed) if arguments.peers else arguments.seed
            how = arguments.max_new_tokens, self._sampling, seed, stop
            for (token,) in self._decoder.tokens(prompts_of(prompt)[0], *how):
                tokens.append(int(token))
                times.append(time.perf_counter())
                if not arguments.json:
                    # A character may take several tokens, and shows only once it is whole.
                    shown = _show(
                        _continuation(tokenizer, prompt, tokens, stop).rstrip("\ufffd"), shown
                    )
        text = _continuation(tokenizer, prompt, tokens, stop)
        self._messages.append({"role": "assistant", "content": text})
        first = times[1] - times[0] if tokens else None
        rate = (len(tokens) - 1) / (times[-1] - times[1]) if tokens[1:] else None
        if not arguments.json:
            _show(f"{text}\n", shown)
            if first is not None and not arguments.quiet:
                speed = f", then {rate:.1f} tokens a second" if rate else ""
                receipt = f"{counted(len(tokens), 'token')}: the first after {first:.2f} s{speed}"
                if len(tokens) == arguments.max_new_tokens and tokens[-1] not in stop:
                    receipt += " (--max-new-tokens allows more)"
                print(receipt, file=sys.stderr)
        figures = {"first_token_seconds": first, "tokens_a_second": rate}
        return {"text": text, "tokens": tokens, "backend": self._backend, **figures}


def _model_in(folder: Path) -> Path | None:
    return ModelFolder(folder).model() or (folder if any(folder.glob("saved_model.pb*")) else None)


def _show(text: str, shown: str) -> str:
    """Prints what the text has beyond what is shown already."""
    if not text.startswith(shown):
        return shown
    progress.report("")
    print(_harmless(text[len(shown) :]), end="", flush=True)
    return text


def _continuation(tokenizer: Any, prompt: list[int], tokens: list[int], stop: list[int]) -> str:
    """Decodes after the prompt, since a tokenizer may drop the space that a text begins with."""
    kept = [token for token in tokens if token not in stop]
    end = prompt[-_DECODED_CONTEXT:]
    whole, before = tokenizer.decode(end + kept), tokenizer.decode(end)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(kept)


def _harmless(text: str) -> str:
    return "".join(
        x if x in "\n\t\u200d" or (x >= "\xa0" and x.isspace()) else printable(x) for x in text
    )


def _tokenizer(path: Path) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UnsupportedError(
            "this needs tokenizers; install graphopt's 'generate' extra"
        ) from None
    try:
        read = Tokenizer.from_file(str(path))
        return read.compile() if hasattr(read, "compile") else read  # As tokenizers 1.0 needs.
    except Exception as error:  # It raises nothing more specific.
        where = printable(str(path))
        raise GraphoptError(f"{where}: cannot read the tokenizer: {cause(error)}") from None


def _token(tokenizer: Any, name: str) -> int:
    if (number := tokenizer.token_to_id(name)) is None:
        raise GraphoptError(f"the tokenizer has no token {quote(name)}")
    return number
