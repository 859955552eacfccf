"""Proving from the graph that a sequence gets the same result in a batch, padded or not, as it gets alone."""

from rnnc._batching.proof import Proof, may_pad, prove

__all__ = ["Proof", "may_pad", "prove"]
