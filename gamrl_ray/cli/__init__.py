"""The gamrl command."""
