"""Estimating and sampling p = P/Z by importance weights and rejection."""
