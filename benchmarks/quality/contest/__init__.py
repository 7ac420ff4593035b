"""Setting the default against the baselines on one set, with intervals, tables and plots."""
