"""`mercury export-triton` writes a model repository for NVIDIA's Triton Inference Server."""

from mercury.cli.launch import Job
from mercury.cli.options import with_grouped_options
from mercury.schema import build
from mercury.serving.triton_repository import RepositoryConfig, write_repository


def run_job(job: Job) -> None:
    config = build(RepositoryConfig, with_grouped_options(job.values))
    write_repository(config)
    print(f"wrote {config.output}; serve it with tritonserver --model-repository={config.output}")
