"""The motif study."""
