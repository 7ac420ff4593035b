"""The chat routes: OpenAI's chat completions and Responses, and Anthropic's Messages."""
