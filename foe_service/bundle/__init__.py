"""What training learnt, how it is stored, and what its experts cost."""
