"""The ways to fuse that `--fuser` names."""
