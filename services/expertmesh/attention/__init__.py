"""The attention service: the scheduler and the layer loop."""
