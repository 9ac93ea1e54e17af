"""The experts service: the routed experts placed on one worker."""
