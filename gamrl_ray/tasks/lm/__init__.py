"""Steering a pretrained language model."""
