"""Where a model runs: choosing the device, sharing the CPU, and tidying a GPU after a failure."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache, wraps
from typing import Any

import torch

from experts.core.errors import SetupError

_CORES = threading.RLock()


def choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise SetupError(f"`device` is {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cuda" and not gpus:
        raise SetupError(f"`device` is {name}, but torch finds no GPU; use `device: auto`")
    # Read from the name, because torch wraps an index around at 128.
    if device.type == "cuda" and int(name.partition(":")[2] or 0) >= gpus:
        raise SetupError(f"`device` is {name}, but the last GPU here is cuda:{gpus - 1}")
    return device


def in_turn(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Models on the CPU take turns, and each has every core that torch was given.

    A turn is one forward pass, so a long reply holds nobody up for more than a token. Splitting the
    cores instead would leave some idle whenever one model has no work.
    """

    @wraps(forward)
    def take_turn(*args: Any, **kwargs: Any) -> Any:
        with _CORES:
            return forward(*args, **kwargs)

    return take_turn


def cpu_thread() -> Executor:
    """The one thread for classifiers, whose batch is a single turn on the CPU.

    OpenMP gives each thread that calls it a team. With more teams than one, their threads outnumber
    the cores and go to sleep between operators, which costs about a third of the speed.
    """
    return _thread_of(os.getpid())


@cache
def _thread_of(process: int) -> Executor:
    return ThreadPoolExecutor(1)


def recover(device: torch.device) -> None:
    """After an error such as a device-side assert, every CUDA call raises, and so does this."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
