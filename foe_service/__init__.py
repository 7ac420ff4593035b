"""Fusion of Experts: ask only the models a request needs, and fuse their answers.

The names in `__all__` are the public interface, and every module is internal. Each name is imported
when it is first used, so that the `foe` command and the client start without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foe_service.api.client import Client
    from foe_service.api.estimator import FusionClassifier
    from foe_service.api.functions import collect, load, train
    from foe_service.api.model import Model
    from foe_service.core.errors import InputError
    from foe_service.core.prediction import NoAnswerError, Prediction
    from foe_service.data.sources import TableFile, Traffic

__all__ = [
    "Client",
    "FusionClassifier",
    "InputError",
    "Model",
    "NoAnswerError",
    "Prediction",
    "TableFile",
    "Traffic",
    "collect",
    "load",
    "train",
]

_MODULES = {
    "Client": "api.client",
    "FusionClassifier": "api.estimator",
    "InputError": "core.errors",
    "Model": "api.model",
    "NoAnswerError": "core.prediction",
    "Prediction": "core.prediction",
    **dict.fromkeys(["TableFile", "Traffic"], "data.sources"),
    **dict.fromkeys(["collect", "load", "train"], "api.functions"),
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
