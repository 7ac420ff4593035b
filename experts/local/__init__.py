"""The `transformers` kind: models that run in this process."""
