"""The live experts: their replicas, their health, and paying for their calls."""
