"""Every `merge_method`, with what it takes and needs."""

from functools import partial

from experts.merging import arithmetic, emr, upcycling
from experts.merging.arithmetic import Thinning, keep_at_random, keep_largest
from experts.merging.job import Method
from experts.merging.learned.table import learned_methods
from experts.merging.recipe import Parameter
from experts.merging.transport import fusion

_WEIGHT = Parameter(1.0, per_model=True, per_tensor=True)


def _task_vectors(thin: Thinning | None = None, elect: bool = False) -> Method:
    """With mergekit's defaults: only TIES normalises, and only DARE rescales."""
    parameters = {
        "weight": _WEIGHT,
        "lambda": Parameter(1.0, per_tensor=True),
        "normalize": Parameter(thin is keep_largest),
    }
    if thin:
        parameters["density"] = Parameter(1.0, least=0, most=1, per_model=True, per_tensor=True)
        parameters["rescale"] = Parameter(thin is keep_at_random)
        parameters["int8_mask"] = Parameter(True)  # a mask takes a byte an entry either way
    return Method(partial(arithmetic.task_vectors, thin=thin, elect=elect), parameters, "required")


METHODS = {
    "linear": Method(arithmetic.linear, {"weight": _WEIGHT, "normalize": Parameter(True)}),
    "slerp": Method(arithmetic.slerp, {"t": Parameter(0.5, per_tensor=True)}, "first", models=2),
    "task_arithmetic": _task_vectors(),
    "ties": _task_vectors(keep_largest, elect=True),
    "dare_linear": _task_vectors(keep_at_random),
    "dare_ties": _task_vectors(keep_at_random, elect=True),
    "expo": Method(
        arithmetic.expo, {"weight": _WEIGHT, "alpha": Parameter(0.1, per_tensor=True)}, "required"
    ),
    "passthrough": Method(
        arithmetic.passthrough, {"scale": Parameter(1.0, per_model=True, per_tensor=True)}, models=1
    ),
    "emr": emr.METHOD,
    "optimal_transport": fusion.METHOD,
    "upcycle": upcycling.METHOD,
}
METHODS |= learned_methods(METHODS)
