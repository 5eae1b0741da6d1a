"""Code of the user's own: its fingerprints, and when a stored file may run it."""
