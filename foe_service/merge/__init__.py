"""`foe merge`: from a recipe file to `experts.merging`."""
