"""The `openai` kind: any server that speaks OpenAI's chat completions."""
