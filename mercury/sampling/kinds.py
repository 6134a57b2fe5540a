"""Which kind of reply a request gets."""

from mercury.diffusion.config import DiffusionConfig
from mercury.model.config import ModelConfig
from mercury.sampling.checked import CheckedReply
from mercury.sampling.reply import Reply
from mercury.sampling.request import Request
from mercury.sampling.revising import RevisingReply
from mercury.sampling.rules import RULES


def new_reply(
    request: Request, model: ModelConfig, diffusion: DiffusionConfig, packs: bool
) -> Reply:
    """`packs` is whether the cache compresses its finished pages."""
    if RULES[request.options.sampler].checks:
        return CheckedReply(request, model, diffusion, packs)
    return (RevisingReply if request.options.revision else Reply)(request, model, diffusion)
