"""Executing one setting, and loading it again."""
