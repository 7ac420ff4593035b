# Three chat models on this machine, and two behind an OpenAI-compatible API.
# Costs are in dollars. They are placeholders: put in your provider's prices, and your own
# estimate of what a local call costs you.

task: generate
loss_range: 10  # the judge scores from 0 to 10

experts:
  smol:
    kind: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_output_tokens: 96
    cost: {per_call: 0.00001}

  flan:
    kind: transformers
    model: google/flan-t5-small
    prompt: "Answer the question. {input}"
    max_output_tokens: 96
    cost: {per_call: 0.000005}

  editor:  # it is given both of their answers, and writes its own
    kind: transformers
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    reads: [smol, flan]
    prompt: "Two drafts, which may be wrong:\n{answers}\n\nAnswer the question: {input}"
    max_output_tokens: 96
    cost: {per_call: 0.00003}

  medium:
    kind: openai
    url: ${POOL_URL}
    model: ${POOL_MEDIUM_MODEL}
    api_key_env: POOL_KEY  # remove these lines for a server that needs no key
    cost: {per_million_input_tokens: 0.15, per_million_output_tokens: 0.6}

  large: &large
    kind: openai
    url: ${POOL_URL}
    model: ${POOL_LARGE_MODEL}
    api_key_env: POOL_KEY
    cost: {per_million_input_tokens: 2.5, per_million_output_tokens: 10}

judge: *large  # a model tends to favour its own answers, so one from outside the pool is better
