"""The `openai` and `anthropic` kinds: chat models over HTTP, in any of the three APIs."""
