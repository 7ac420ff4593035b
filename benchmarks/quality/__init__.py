"""Quality against cost, on recorded sets."""
