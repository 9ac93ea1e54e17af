"""Code generated from protos/expertmesh/v1 by `make protos`."""
