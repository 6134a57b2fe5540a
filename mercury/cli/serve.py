"""`mercury serve` answers HTTP requests until it is told to stop."""

import os

from mercury.cli.launch import Job
from mercury.cli.options import with_grouped_options
from mercury.schema import build
from mercury.serving.server import ServeConfig, serve


def run_job(job: Job) -> None:
    values = with_grouped_options(job.values)
    if values.get("api_key") is None:
        values["api_key"] = os.environ.get("MERCURY_API_KEY") or None
    config = build(ServeConfig, values)
    # Scripts read the port from this line, so it goes to stdout and is flushed.
    serve(config, lambda url: print(f"serving {config.checkpoint} at {url}", flush=True))
