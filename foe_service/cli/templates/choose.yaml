# Examples are JSON Lines, with the options in the input:
#   {"input": "Which is a planet?\nA. The Sun\nB. Mars", "target": "B"}
# Edit the experts, then: foe check; foe collect examples.jsonl -o records.jsonl

task: choose
labels: [A, B, C, D]  # every letter that a question may offer
# answer_pattern: 'answer is \(?([A-Z])'  # for models that reason before they answer

experts:
  small:
    kind: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct  # or a folder
    prompt: &prompt "{input}\n\nAnswer with the letter alone."
    cost: {per_call: 0.00001}  # in any one unit, the same for all experts

  large:
    kind: openai  # any OpenAI-compatible server
    url: http://127.0.0.1:8080/v1
    model: some-model
    # api_key_env: LARGE_KEY  # the variable that holds the key; a local server needs none
    prompt: *prompt
    cost: {per_million_input_tokens: 2.5, per_million_output_tokens: 10}
