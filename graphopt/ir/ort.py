"""Opening ONNX Runtime sessions, the same way everywhere."""

from __future__ import annotations

from pathlib import Path
from typing import Any

Session = Any


def open_session(model: Path | bytes, *, optimize: bool = False) -> Session:
    """With `optimize` off, ONNX Runtime runs the nodes as they are, which makes it a reference."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # A reference runs once or twice, so preparing for many runs only costs time and memory.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model if isinstance(model, bytes) else str(model)
    if not isinstance(model, bytes):
        options.add_session_config_entry("session.load_model_format", "ONNX")
    return ort.InferenceSession(
        source, options, providers=["CPUExecutionProvider"], enable_fallback=0
    )


def run_session(session: Session, feed: dict[str, Any], options: Any = None) -> dict[str, Any]:
    results = session.run(None, feed, options)
    return {output.name: result for output, result in zip(session.get_outputs(), results)}
