"""Running and training nets, on this project's engine or on BVLC Caffe."""

from faceverify.backends.base import Backend

__all__ = ["Backend"]
