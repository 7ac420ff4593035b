# Examples are JSON Lines: {"input": "Acme bills $1,250.", "target": {"vendor": "Acme", "total": 1250}}
# or a table with the columns input, target.vendor, target.total and target.due.
# Edit the experts, then: foe check; foe collect examples.jsonl -o records.jsonl

task: extract
schema:  # a JSON Schema, or the name of its file
  type: object
  properties:
    vendor: {type: string, description: Who sent the invoice}
    total: {type: number}
    due: {type: [string, "null"], format: date}
  required: [vendor, total]

experts:
  small:
    kind: openai  # any OpenAI-compatible server
    url: http://127.0.0.1:8080/v1
    model: some-small-model
    prompt: &prompt "Reply with one JSON object that fits this schema:\n{schema}\n\n{input}"
    cost: {per_million_input_tokens: 0.1, per_million_output_tokens: 0.4}

  large:
    kind: openai
    url: http://127.0.0.1:8080/v1
    model: some-model
    # api_key_env: LARGE_KEY  # the variable that holds the key; a local server needs none
    # supports: [response_format]  # to have the server hold it to the schema
    prompt: *prompt
    cost: {per_million_input_tokens: 2.5, per_million_output_tokens: 10}

  # rules:
  #   kind: python
  #   call: my_rules:predict  # in my_rules.py beside this file: a dict of fields for each input
  #   cost: {per_call: 0}
