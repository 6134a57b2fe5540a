"""The ways to decode."""

from mercury.engine.decoding.rules import DECODERS

__all__ = ["DECODERS"]
