"""Defaults and tolerances, which a command can read without importing anything heavy."""

ROUNDING = 1 + 1e-12  # the one tolerance on money: ten times 0.1 fits within 1

MAX_REQUESTS = 1024
GATEWAY_BODY_MB = 10
WORKER_BODY_MB = 100  # a gateway sends it whole batches
DEFAULT_STORE = "foe.db"
DEFAULT_ROUTE = "foe"  # the name of the one route of a plain `foe.yaml`
QUOTINGS = ("csv", "single", "none")
