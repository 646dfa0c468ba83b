"""Splitting a jaxpr into device work and host segments. `partition` is the one entry."""
