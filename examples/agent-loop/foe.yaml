task: generate
reference: large
aliases: [large]  # the name that the agent sends
currency: USD

experts:
  small:
    kind: openai
    url: ${PROVIDER:-http://127.0.0.1:8080}/v1
    model: small
    cost:
      per_million_input_tokens: 0.25
      per_million_cached_input_tokens: 0.025
      per_million_cache_write_tokens: 0.3125
      per_million_output_tokens: 1.25
      cache_ttl_s: 3  # only because the simulation's clock is fast

  large:
    kind: openai
    url: ${PROVIDER:-http://127.0.0.1:8080}/v1
    model: large
    cost:
      per_million_input_tokens: 3
      per_million_cached_input_tokens: 0.3
      per_million_cache_write_tokens: 3.75
      per_million_output_tokens: 15
      cache_ttl_s: 3
