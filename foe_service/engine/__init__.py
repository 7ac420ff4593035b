"""The request loop: plan, ask, and fuse."""
