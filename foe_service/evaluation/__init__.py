"""Measuring quality against cost, and reporting it."""
