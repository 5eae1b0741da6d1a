"""Autoregressive networks, and their training by maximum likelihood."""
