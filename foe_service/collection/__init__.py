"""From examples to records, by asking every expert."""
