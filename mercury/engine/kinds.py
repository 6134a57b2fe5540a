"""Which kind of reply a request gets."""

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.decoding.revision import RevisingReply
from mercury.engine.decoding.rules import RULES
from mercury.engine.decoding.speculative import CheckedReply
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence
from mercury.model.config import ModelConfig


def new_reply(
    request: Request, model: ModelConfig, diffusion: DiffusionConfig, packs: bool
) -> Sequence:
    """`packs` is whether the cache compresses its finished pages."""
    if RULES[request.options.sampler].checks:
        return CheckedReply(request, model, diffusion, packs)
    return (RevisingReply if request.options.revision else Sequence)(request, model, diffusion)
