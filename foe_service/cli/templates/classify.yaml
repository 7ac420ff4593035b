# Examples are a table, or JSON Lines: {"input": "A fine film.", "target": "positive"}
# Edit the experts, then: foe check; foe collect examples.jsonl -o records.jsonl

task: classify
labels: [negative, positive]

# For texts, this makes the free student much better. It takes about 10 ms a request.
# encoder: sentence-transformers/all-MiniLM-L6-v2

experts:
  small:
    kind: transformers
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english  # or a folder
    # label_map: {LABEL_0: negative, LABEL_1: positive}  # if its labels are not yours
    cost: {per_call: 0.00001}  # in any one unit, the same for all experts

  large:
    kind: openai  # any OpenAI-compatible server
    url: http://127.0.0.1:8080/v1
    model: some-model
    # api_key_env: LARGE_KEY  # the variable that holds the key; a local server needs none
    prompt: "Is this text negative or positive? Answer in one word.\n\n{input}"
    cost: {per_million_input_tokens: 2.5, per_million_output_tokens: 10}

  # rules:
  #   kind: python
  #   call: my_rules:predict  # in my_rules.py beside this file: a list of inputs in, of labels out
  #   cost: {per_call: 0}
