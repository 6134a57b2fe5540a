"""The ways to decode. `base.py` defines a decoder, and `samplers.py` lists the built-in ones."""

from mercury.engine.decoding import samplers as samplers  # importing it registers them
from mercury.engine.decoding.base import SAMPLERS, Decoder
from mercury.engine.decoding.block import BlockDecoder
from mercury.engine.decoding.editing import EditingDecoder
from mercury.engine.decoding.revision import RevisionDecoder
from mercury.engine.decoding.scoring import ScoringDecoder
from mercury.engine.request import Request
from mercury.schema import options_of

__all__ = ["SAMPLERS", "new_decoder"]


def new_decoder(request: Request) -> Decoder:
    """Return a decoder for one request, as its resolved options describe it."""
    if request.scored:
        return ScoringDecoder()
    options = request.options
    sampler = SAMPLERS[options.sampler]
    declared = options_of(sampler)
    values = {name: value for name, value in options.sampler_options.items() if name in declared}
    decoder = sampler(**values).decoder()
    if not options.revision and options.editing_threshold is None:
        return decoder
    assert isinstance(decoder, BlockDecoder)
    return RevisionDecoder(decoder) if options.revision else EditingDecoder(decoder)
