"""The `.gopt` file: a zip of a manifest, the optimized graph, and each GPU's plan and code."""

from __future__ import annotations

import json
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt.errors import GraphoptError, cause
from graphopt.files import PathLike, atomic_write
from graphopt.ir.extras import extras_of
from graphopt.parsers.onnx import read_file

FORMAT = "graphopt-bundle"
VERSION = 1
MANIFEST, MODEL, WEIGHTS = "manifest.json", "model.onnx", "model.onnx.data"
_LARGEST_MANIFEST = 16 << 20


def is_bundle(path: Path) -> bool:
    if path.suffix == ".gopt" or not path.is_file():
        return path.suffix == ".gopt"
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def write_bundle(
    path: PathLike, manifest: Mapping[str, Any], members: Mapping[str, bytes | Path]
) -> None:
    """Members are stored as they are and without dates, so the same input gives the same bytes."""
    header = {"format": FORMAT, "version": VERSION, **manifest}
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in {MANIFEST: json.dumps(header, indent=1).encode(), **members}.items():
            if isinstance(content, bytes):
                archive.writestr(zipfile.ZipInfo(name), content)
                continue
            entry = zipfile.ZipInfo.from_file(content, name)
            entry.date_time, entry.external_attr = (1980, 1, 1, 0, 0, 0), 0
            with content.open("rb") as source, archive.open(entry, "w") as member:
                shutil.copyfileobj(source, member)


@contextmanager
def opened_bundle(path: Path) -> Iterator[ir.Model]:
    """The bundle's graph. Kernel source is always generated again from it, never loaded."""
    with tempfile.TemporaryDirectory(prefix="graphopt-", ignore_cleanup_errors=True) as folder:
        try:
            with zipfile.ZipFile(path) as archive:
                _require_known_version(archive)
                for name in (MODEL, *{WEIGHTS}.intersection(archive.namelist())):
                    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
                        raise ValueError(
                            f"{name} is compressed, which a bundle's members never are"
                        )
                    archive.extract(name, folder)
        except (
            OSError,
            EOFError,
            KeyError,
            ValueError,
            RuntimeError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise GraphoptError(f"not a readable bundle: {cause(error)}") from None
        model = read_file(Path(folder, MODEL))
        extras_of(model).path = path
        yield model


def _require_known_version(archive: zipfile.ZipFile) -> None:
    with archive.open(MANIFEST) as member:
        manifest = json.loads(member.read(_LARGEST_MANIFEST))
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError("its manifest is not a graphopt bundle's")
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"its format version is {manifest.get('version')!r}, and this graphopt reads "
            f"version {VERSION}; upgrade graphopt"
        )
