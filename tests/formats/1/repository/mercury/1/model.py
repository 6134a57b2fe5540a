"""The engine comes from the mercury-dlm package, which Triton's Python must have."""

from mercury.serving.triton_backend import TritonPythonModel  # noqa: F401
