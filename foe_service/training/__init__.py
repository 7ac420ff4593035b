"""From records to a bundle."""
