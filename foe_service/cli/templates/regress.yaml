# Examples are a table, or JSON Lines: {"input": "A fine film.", "target": 4}
# Edit the experts, then: foe check; foe collect examples.jsonl -o records.jsonl

task: regress
answer_pattern: '(-?\d+(?:\.\d+)?)'  # where a text holds the number; the last match counts

# For texts, this makes the free student much better. It takes about 10 ms a request.
# encoder: sentence-transformers/all-MiniLM-L6-v2

experts:  # their scales may differ from each other's and from the target's
  small:
    kind: transformers
    model: google/flan-t5-small  # or a folder
    prompt: &prompt "{input}\n\nRate this review from 1 to 5. Answer with the number alone."
    max_output_tokens: 8
    cost: {per_call: 0.00001}  # in any one unit, the same for all experts

  large:
    kind: openai  # any OpenAI-compatible server
    url: http://127.0.0.1:8080/v1
    model: some-model
    # api_key_env: LARGE_KEY  # the variable that holds the key; a local server needs none
    prompt: *prompt
    cost: {per_million_input_tokens: 2.5, per_million_output_tokens: 10}

  # metric:
  #   kind: python
  #   call: my_metric:predict  # in my_metric.py beside this file: inputs in, [{"value": …}, …] out
  #   cost: {per_call: 0}
