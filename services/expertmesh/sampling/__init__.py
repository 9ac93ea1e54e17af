"""The sampling service: the output head and the draw."""
