# Examples are a table, or JSON Lines: {"input": "It came late and broken.", "target": ["delivery", "quality"]}
# Edit the experts, then: foe check; foe collect examples.jsonl -o records.jsonl

task: multilabel
labels: [delivery, price, quality]

# For texts, this makes the free student much better. It takes about 10 ms a request.
# encoder: sentence-transformers/all-MiniLM-L6-v2

experts:
  small:
    kind: openai  # any OpenAI-compatible server
    url: http://127.0.0.1:8080/v1
    model: some-small-model
    prompt: &prompt "Which of delivery, price and quality is this about? List them with commas, or say none.\n\n{input}"
    cost: {per_million_input_tokens: 0.1, per_million_output_tokens: 0.4}

  large:
    kind: openai
    url: http://127.0.0.1:8080/v1
    model: some-model
    # api_key_env: LARGE_KEY  # the variable that holds the key; a local server needs none
    prompt: *prompt
    cost: {per_million_input_tokens: 2.5, per_million_output_tokens: 10}

  # rules:
  #   kind: python
  #   call: my_rules:predict  # in my_rules.py beside this file: a list of labels for each input
  #   cost: {per_call: 0}
