"""Judging a policy against p, on evidence that training never sees."""
