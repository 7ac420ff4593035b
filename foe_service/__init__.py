"""Fusion of Experts as a service: config, files, bundles, the request loop, REST and the CLI."""
