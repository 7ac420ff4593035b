"""The settings of each kind of expert. A spec describes an expert, and `factory` starts it."""
