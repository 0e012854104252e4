"""Vocabulary shards, DTensor, and heads that a library gathers for each call."""
