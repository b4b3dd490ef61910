"""Schemes: the ways in which a block stores its scales."""
