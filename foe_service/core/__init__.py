"""The types and helpers that every other subpackage may use."""
