task: classify
labels: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
read_input: false # the fuser could learn digits from the pixels; here only experts may see them
experts:
  blurred:
    kind: python
    call: specialists:blurred
    cost: {per_call: 0.5}
  top:
    kind: python
    call: specialists:top
    cost: {per_call: 1}
  bottom:
    kind: python
    call: specialists:bottom
    cost: {per_call: 1}
  high_digits:
    kind: python
    call: specialists:high_digits
    cost: {per_call: 2}
  striped:
    kind: python
    call: specialists:striped
    cost: {per_call: 5}
