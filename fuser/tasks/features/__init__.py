"""The numbers that tasks read off an output, beside its answer."""
