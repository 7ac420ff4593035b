"""Fusers: the outputs of any subset of experts in, an answer and its expected loss out."""
