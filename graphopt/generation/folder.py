"""Reads what an exporter leaves beside a language model: its settings and its chat template."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from graphopt.errors import GraphoptError, about, cause, listing, printable, quote

_MODEL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")
_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "repetition_penalty": float}
_LARGEST_FILE = 16 << 20
_log = logging.getLogger("graphopt")


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._settings = path, cache(self._read)

    def model(self) -> Path | None:
        """Returns the file that the settings name, or that has a usual name, or the only one."""
        folders = self.path, self.path / "onnx"
        found = [x for folder in folders for x in sorted(folder.glob("*.onnx")) if x.is_file()]
        named = _table(self._settings("genai_config.json"), "model", "decoder").get("filename")
        for name in (named, *_MODEL_NAMES):
            if file := next((x for x in found if x.name == name), None):
                return file
        if len(found) > 1:
            names = listing([quote(str(x.relative_to(self.path))) for x in found])
            raise GraphoptError(f"the folder has several models, so name one: {names}")
        return next(iter(found), None)

    def end_tokens(self) -> list[int | str]:
        """A chat model's end of turn is often in only one of the files."""
        ends = (x.get(key) for x in self._tables() for key in ("eos_token_id", "eos_token"))
        found = (_content(x) for end in ends for x in (end if isinstance(end, list) else [end]))
        return [x for x in found if isinstance(x, int | str)]

    def context(self) -> int | None:
        keys = "context_length", "max_position_embeddings", "n_positions"
        found = (x.get(key) for x in self._tables() for key in keys)
        return next((x for x in found if isinstance(x, int) and x > 0), None)

    def sampling(self) -> dict[str, Any]:
        """Returns the defaults. A temperature counts only with `do_sample`."""
        given = self._settings("generation_config.json") | _table(
            self._settings("genai_config.json"), "search"
        )
        found = {
            x: kind(given[x])
            for x, kind in _SAMPLING.items()
            if isinstance(given.get(x), int | float)
        }
        found["temperature"] = found.get("temperature", 1.0) * bool(given.get("do_sample"))
        return {name: value for name, value in found.items() if value}

    @cached_property
    def template(self) -> str:
        if (path := self.path / "chat_template.jinja").is_file():
            return _text(path)
        for name in ("tokenizer_config.json", "chat_template.json"):
            found = self._settings(name).get("chat_template")
            if isinstance(found, list):
                named = (x for x in found if isinstance(x, dict) and x.get("name") == "default")
                found = next(named, {}).get("template")
            if isinstance(found, str):
                return found
        with about(self.path):
            raise GraphoptError(
                "there is no chat template, in chat_template.jinja or tokenizer_config.json"
            )

    def special_tokens(self) -> dict[str, str]:
        """A template knows these by their names, such as `bos_token`."""
        given = self._settings("special_tokens_map.json") | self._settings("tokenizer_config.json")
        found = {name: _content(x) for name, x in given.items() if name.endswith("_token")}
        return {name: x for name, x in found.items() if isinstance(x, str)}

    def _tables(self) -> Iterator[dict[str, Any]]:
        yield _table(self._settings("genai_config.json"), "model")
        yield from map(
            self._settings, ("generation_config.json", "config.json", "tokenizer_config.json")
        )

    def _read(self, name: str) -> dict[str, Any]:
        """A file that is no JSON is passed over with a warning, since a model runs without it."""
        if not (path := self.path / name).is_file():
            return {}
        try:
            return _table(json.loads(_text(path)))
        except (GraphoptError, ValueError, RecursionError) as error:
            _log.warning("%s is left out: %s", printable(str(path)), cause(error))
            return {}


def _text(path: Path) -> str:
    with about(path):
        try:
            if path.stat().st_size > _LARGEST_FILE:
                raise OSError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
            return path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise GraphoptError(f"cannot read it: {cause(error)}") from None


def _table(value: Any, *keys: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {}
    return _table(value.get(keys[0]), *keys[1:]) if keys else value


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
