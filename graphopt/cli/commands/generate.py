"""Continues a text with a language model."""

from __future__ import annotations

import json
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from graphopt import api, progress
from graphopt.cli.common import Reply, source_of
from graphopt.errors import GraphoptError, UnsupportedError, about, cause, printable, quote

_END_KEYS = ("eos_token_id", "eos_token")


def main(arguments: Namespace) -> Reply:
    path = arguments.tokenizer or arguments.model.with_name("tokenizer.json")
    tokenizer = _tokenizer(path := path / "tokenizer.json" if path.is_dir() else path)
    prompt = tokenizer.encode(arguments.prompt).ids
    stop = [_token(tokenizer, name) for name in arguments.stop] or _end_tokens(tokenizer, path)
    how = {name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p", "seed")}
    tokens, shown, times = [], "", []
    with about(arguments.model):
        program = api.compile(source_of(arguments).model, backend=arguments.backend)
        progress.report("generating")
        for token in program.generate(
            prompt, arguments.max_new_tokens, stream=True, stop=stop, **how
        ):
            tokens.append(token)
            times.append(time.perf_counter())
            # A character may take several tokens, and shows only once it is whole.
            text = _continuation(tokenizer, prompt, tokens, stop).rstrip("\ufffd")
            if not arguments.json and text.startswith(shown):
                progress.report("")
                print(_harmless(text[len(shown) :]), end="", flush=True, file=sys.stdout)
                shown = text
    text = _continuation(tokenizer, prompt, tokens, stop)
    rate = (len(times) - 1) / (times[-1] - times[0]) if times[1:] else None
    data = {"text": text, "tokens": tokens, "backend": program.backend, "tokens_a_second": rate}
    return Reply(_harmless(text[len(shown) :]), data)


def _continuation(tokenizer: Any, prompt: list[int], tokens: list[int], stop: list[int]) -> str:
    """Decodes after the prompt, since a tokenizer may drop the space that a text begins with."""
    kept = [token for token in tokens if token not in stop]
    whole, before = tokenizer.decode(prompt + kept), tokenizer.decode(prompt)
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


def _end_tokens(tokenizer: Any, path: Path) -> list[int]:
    """Returns the end tokens that the files beside the tokenizer name, if there are any."""
    found: list[Any] = []
    for name in ("generation_config.json", "config.json", "tokenizer_config.json"):
        try:
            settings = json.loads(path.with_name(name).read_text("utf-8-sig"))
            ends = [settings.get(key) for key in _END_KEYS]
        except (OSError, ValueError, AttributeError, RecursionError):
            continue
        found += [x for end in ends for x in (end if isinstance(end, list) else [end])]
    numbers = (tokenizer.token_to_id(x) if isinstance(x, str) else x for x in found)
    return [x for x in numbers if isinstance(x, int)]
