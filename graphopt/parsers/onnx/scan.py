"""Copies a serialized model without its weights, leaving a note of where each one lies."""

from __future__ import annotations

import mmap

import onnx

from graphopt.ir.weights import SMALL_BYTES
from graphopt.ir.wire import LENGTH_DELIMITED, Bytes, field_header, read_varint

IN_PLACE_KEY = "graphopt.in_place"
"""An `external_data` key whose value is "offset,length" within the model file itself."""

_DEEPEST_MESSAGE = 100
_RAW_DATA = 9
_FIXED_WIDTHS = {1: 8, 5: 4}
# The fields through which each kind of message can reach a tensor.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {},
}


class CutOff(ValueError):
    """A field promises more bytes than there are."""


def without_weights(data: Bytes) -> bytes:
    try:
        return _strip(data, 0, len(data), "model", 0)
    except IndexError:
        raise CutOff from None


def _strip(data: Bytes, position: int, end: int, kind: str, depth: int) -> bytes:
    if depth > _DEEPEST_MESSAGE:
        raise ValueError("its graphs are nested too deeply")
    routes, pieces, kept_from = _ROUTES[kind], [], position
    while position < end:
        start = position
        tag, position = read_varint(data, position)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == 0:
            _, position = read_varint(data, position)
        elif wire_type in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[wire_type]
        elif wire_type == LENGTH_DELIMITED:
            length, body = read_varint(data, position)
            position = body + length
            if length <= SMALL_BYTES or position > end:
                continue
            if number in routes:
                inner = _strip(data, body, position, routes[number], depth + 1)
                pieces += [data[kept_from:start], field_header(number, len(inner)), inner]
                kept_from = position
            elif kind == "tensor" and number == _RAW_DATA:
                pieces += [data[kept_from:start], _note(body, length)]
                kept_from = position
                _release_pages(data)
        else:
            raise ValueError("it is not a protobuf message")
    if position > end:
        raise CutOff
    pieces.append(data[kept_from:end])
    return b"".join(pieces)


def _release_pages(data: Bytes) -> None:
    """Touching one byte of a mapped file can bring in megabytes, which count as our memory."""
    if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)


def _note(offset: int, length: int) -> bytes:
    note = onnx.TensorProto()
    note.external_data.add(key=IN_PLACE_KEY, value=f"{offset},{length}")
    return note.SerializeToString()
