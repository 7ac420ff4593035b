"""What a server takes unless it is told otherwise."""

MAX_REQUESTS = 1024
GATEWAY_BODY_MB = 10
WORKER_BODY_MB = 100  # a gateway sends it whole batches


SAMPLES = {
    "classify": "A fine film, well worth seeing.",
    "choose": "Which of these is a planet?\nA. The Sun\nB. Mars",
    "regress": "A fine film, well worth seeing.",
    "generate": "What is the capital of Peru?",
}
