task: classify
labels: [billing, delivery, account, fault]
reference: large
aliases: [large]  # the name that the application sends
currency: USD

experts:
  large:
    kind: openai
    url: ${PROVIDER:-http://127.0.0.1:8080}/v1
    model: large
    cost: {per_million_input_tokens: 2.5, per_million_output_tokens: 10}
