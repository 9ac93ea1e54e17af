"""Implementations of the `Ops` protocol."""
