"""One engine behind OpenAI's and Mercury's HTTP routes, or behind Triton Inference Server."""
