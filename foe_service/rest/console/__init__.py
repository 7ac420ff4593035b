"""The endpoints that the console reads, and that any program may."""
