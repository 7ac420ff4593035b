task: classify
labels: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
read_input: false # the fuser could learn digits from the pixels; here only experts may see them
experts: # each runs in the process that asks it, unless its `worker` is set
  blurred:
    kind: python
    call: specialists:blurred
    worker: ${SMALL_WORKER_URL:-}
    cost: {per_call: 0.5}
  top:
    kind: python
    call: specialists:top
    worker: ${SMALL_WORKER_URL:-}
    cost: {per_call: 1}
  bottom:
    kind: python
    call: specialists:bottom
    worker: ${SMALL_WORKER_URL:-}
    cost: {per_call: 1}
  high_digits:
    kind: python
    call: specialists:high_digits
    worker: ${SMALL_WORKER_URL:-}
    cost: {per_call: 2}
  striped:
    kind: python
    call: specialists:striped
    worker: ${LARGE_WORKER_URL:-}
    cost: {per_call: 5}
