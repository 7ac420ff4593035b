"""Reading and writing examples and records."""
