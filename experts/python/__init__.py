"""The `python` kind: the user's own functions."""
