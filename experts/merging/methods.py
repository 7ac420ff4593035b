"""Every `merge_method`, with what it takes and needs."""

from collections.abc import Callable
from functools import partial

from experts.merging import arithmetic, emr, upcycling
from experts.merging.arithmetic import Sparsifier, keep_at_random, keep_largest
from experts.merging.learned import methods as learned
from experts.merging.learned import tuning
from experts.merging.learned.auto import auto
from experts.merging.recipe import SEED, Job, Method, Parameter
from experts.merging.sources import Rule
from experts.merging.transport import fusion

_WEIGHT = Parameter(1.0, per_model=True, per_tensor=True)
_LAMBDA = Parameter(0.3)
_HELD_OUT = Parameter(400, least=1)


def _sampling(max_examples: int) -> dict[str, Parameter]:
    return {"max_examples": Parameter(max_examples, least=1), "seed": SEED}


def _tuning(learning_rate: float) -> dict[str, Parameter]:
    return _sampling(1024) | {
        "held_out": _HELD_OUT,
        "lambda": _LAMBDA,
        "steps": Parameter(1000, least=1),
        "learning_rate": Parameter(learning_rate, least=0),
    }


def _learned(run: Callable[[Job], Rule], **parameters: Parameter) -> Method:
    return Method(run, _sampling(256) | parameters, examples="inputs")


def _task_vectors(sparsify: Sparsifier | None = None, elect: bool = False) -> Method:
    """With mergekit's defaults: only TIES normalises, and only DARE rescales."""
    parameters = {
        "weight": _WEIGHT,
        "lambda": Parameter(1.0, per_tensor=True),
        "normalize": Parameter(sparsify is keep_largest),
    }
    if sparsify:
        parameters["density"] = Parameter(1.0, least=0, most=1, per_model=True, per_tensor=True)
        parameters["rescale"] = Parameter(sparsify is keep_at_random)
        parameters["int8_mask"] = Parameter(True)  # a mask takes a byte an entry either way
    return Method(
        partial(arithmetic.task_vectors, sparsify=sparsify, elect=elect), parameters, "required"
    )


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
    "greedy_soup": Method(learned.greedy_soup, _sampling(256), examples="labelled"),
    "fisher": _learned(learned.fisher, empirical=Parameter(False), normalize=Parameter(False)),
    "regmean": _learned(learned.regmean, off_diagonal=Parameter(0.95, least=0, most=1)),
    "mats": _learned(learned.mats, iterations=Parameter(30, least=1), **{"lambda": _LAMBDA}),
    "adamerging": Method(
        tuning.adamerging, _tuning(1e-3) | {"layer_wise": Parameter(True)}, "required", "inputs"
    ),
    "wemoe": Method(tuning.wemoe, _tuning(1e-4), "required", "inputs"),
}
METHODS["auto"] = Method(
    partial(auto, methods=METHODS), _sampling(128) | {"held_out": _HELD_OUT}, examples="labelled"
)
