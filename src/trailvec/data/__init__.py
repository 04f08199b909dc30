"""Data structures that every stage shares: ragged arrays, id maps, corpora and queries."""
