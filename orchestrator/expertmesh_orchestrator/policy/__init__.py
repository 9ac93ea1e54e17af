"""Decisions as pure functions: facts in, a plan out."""
