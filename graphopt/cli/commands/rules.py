"""Lists the rules and their laws."""

from __future__ import annotations

import textwrap
from argparse import Namespace

from graphopt.cli.common import Reply
from graphopt.passes.catalog import catalog, reference_page


def main(arguments: Namespace) -> Reply:
    entries = catalog()
    indent = {"initial_indent": "    ", "subsequent_indent": "    "}
    text = "\n".join(
        f"{entry.name} ({entry.exactness})\n{textwrap.fill(entry.law, 100, **indent)}"  # type: ignore[arg-type]
        for entry in entries
    )
    data = {"rules": [entry._asdict() for entry in entries]}
    return Reply(reference_page().rstrip() if arguments.markdown else text, data)
