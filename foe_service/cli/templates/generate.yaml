# Examples are a table, or JSON Lines: {"input": "What is the capital of Peru?", "target": "Lima"}
# Edit the experts, then: foe check; foe collect examples.jsonl -o records.jsonl

task: generate
metric: rougeL  # against `target`; or exact_match, rouge2, chrf, recorded, domain, module:function
# answer_pattern: 'Answer: (.+)'  # if only a short answer in the text counts

# No targets? Remove `metric`, and let a model score the answers during `collect`.
# judge:
#   kind: openai
#   url: http://127.0.0.1:8080/v1
#   model: some-model
#   cost: {per_million_input_tokens: 2.5, per_million_output_tokens: 10}

experts:
  small:
    kind: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct  # or a folder
    # prompt: "Answer briefly: {input}"
    # max_output_tokens: 256  # a local model sets memory aside for this many
    cost: {per_call: 0.00001}  # in any one unit, the same for all experts

  large:
    kind: openai  # any OpenAI-compatible server
    url: http://127.0.0.1:8080/v1
    model: some-model
    # api_key_env: LARGE_KEY  # the variable that holds the key; a local server needs none
    # samples: 3  # may be asked up to three times, while its answers disagree
    cost: {per_million_input_tokens: 2.5, per_million_output_tokens: 10}
