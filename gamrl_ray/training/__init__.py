"""The one training loop, its schedule and state, and the sources of its samples."""
