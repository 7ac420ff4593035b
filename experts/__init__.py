"""Experts: what they take, what they give, what they cost, and every kind that can be asked."""
