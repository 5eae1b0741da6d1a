"""W&B: a copy of the records for watching, from which tables can be rebuilt too."""
