"""The `foe` command."""
