"""`mercury serve`."""

import os
from typing import Any

from mercury.cli.launch import Job, launch
from mercury.cli.options import TEXT_OPTIONS, with_grouped_options
from mercury.cli.verbatim import as_options, take_verbatim
from mercury.schema import build


def main(arguments: list[str]) -> None:
    typed, arguments = take_verbatim(arguments, [*TEXT_OPTIONS, "api_key", "name", "host"])
    typed.setdefault("api_key", os.environ.get("MERCURY_API_KEY") or None)
    launch("serve", as_options(arguments, ["checkpoint"]), lambda job: _serve(job, typed), False)


def _serve(job: Job, typed: dict[str, Any]) -> None:
    from mercury.serving.server import ServeConfig, serve

    serve(build(ServeConfig, with_grouped_options(job.values | typed)))
