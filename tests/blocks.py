"""Runs attention in blocks of a chosen size, or as one matrix whatever the length."""

from headwise.models.devices.backend import BACKENDS, compiling_for


def blocks_of(size):
    """A context. It is part of every compilation's key, so none is shared between sizes."""
    BACKENDS.setdefault(name := f"blocks-of-{size}", BACKENDS["cpu"]._replace(attention_block=size))
    return compiling_for(name)


def whole_matrix():
    return blocks_of(2**20)
