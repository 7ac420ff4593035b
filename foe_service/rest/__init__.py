"""The REST API. Routes only translate; the work is done by the `Engine`."""
