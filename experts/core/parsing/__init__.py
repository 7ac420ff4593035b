"""Reading what an expert said as a label, a number, a text, a set of labels or fields."""
