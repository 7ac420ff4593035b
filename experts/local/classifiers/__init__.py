"""Models that give a label or a number in one pass, and the ways to speed them up."""
