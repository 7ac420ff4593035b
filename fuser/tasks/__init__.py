"""What each task means for fusing: its evidence, beliefs and losses."""
