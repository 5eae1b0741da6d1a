"""Searching a task's settings with Optuna, on Ray Tune."""
