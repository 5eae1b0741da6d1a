"""Vocabularies, padded batches and file readers."""
