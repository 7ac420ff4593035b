"""What all kinds of expert share: inputs, outputs, labels and prices."""
