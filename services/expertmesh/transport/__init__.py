"""Carries the services' protocols within a process and between processes."""
