"""Answering only where the answer is sure enough, with a certified accuracy.

A request is answered if its confidence reaches a threshold. Thresholds are tested on held-out rows
from a strict one down, each by an exact binomial test, stopping at the first that fails. That is
fixed-sequence testing, so the chance of certifying any bad one is at most the risk. The strictest
thresholds answer too few rows to pass, so the sequence starts where the training rows, which have
no other say, promise the clearest pass.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, ndtri

from frugal.planner import StateEstimate, Steps
from fuser.arrays import Bools, Floats
from fuser.tasks.base import Task
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.parts import PartsTask

THRESHOLDS = 200
# By Chebyshev's inequality, a confidence that further experts are expected to move by a squared
# distance g rises by more than the root of g / HOPE with a chance of at most HOPE.
HOPE = 0.1


@dataclass(frozen=True)
class Certificate:
    """The least confidence to answer with. It is infinite if nothing could be certified."""

    threshold: float
    rows_needed: int | None = None  # then, how many held-out rows would do, if any number would


def is_right_or_wrong(task: Task, quality: Floats) -> bool:
    """An answer with several parts is right if all of them are."""
    return isinstance(task, ClassificationTask | PartsTask) or bool(np.isin(quality, (0, 1)).all())


def prospects(task: Task, state: StateEstimate, steps: Steps) -> Floats:
    """[rows]: the confidence where the planner stops, and elsewhere the most that it may reach.

    A request abstains as soon as this is below its threshold.
    """
    goes_on = steps.ask.any(1)
    rise = np.sqrt(steps.gain_left.clip(min=0) / HOPE) * goes_on
    return np.where(
        state.answerable, task.confidence(state.belief) + rise, np.where(goes_on, 2.0, 0.0)
    )


def certify(
    trained: tuple[Floats, Bools], held_out: tuple[Floats, Bools], min_accuracy: float, risk: float
) -> Certificate:
    """Each pair is the rows' confidences, and whether they were right."""
    thresholds = np.unique(np.quantile(trained[0], np.linspace(0, 1, THRESHOLDS), method="lower"))
    thresholds = np.append(thresholds[thresholds > 0][::-1], 1e-9)
    answered, wrong = _counts(*trained, thresholds)
    allowed = 1 - min_accuracy
    # Standard errors by which a threshold would pass, for each root of a row. One wrong answer is
    # added, or a few lucky rows at the top would look best.
    error = (wrong + 1) / (answered + 2)
    lead = (allowed - error) * np.sqrt(answered / len(trained[0]) / (allowed * min_accuracy))
    start = int(lead.argmax())
    answered, wrong = _counts(*held_out, thresholds[start:])
    passes = (answered > 0) & (bdtr(wrong, answered, allowed) <= risk)
    if count := int(np.logical_and.accumulate(passes).sum()):
        return Certificate(float(thresholds[start + count - 1]))
    return Certificate(math.inf, _rows_needed(trained, thresholds, min_accuracy, risk))


def _counts(confidence: Floats, right: Bools, thresholds: Floats) -> tuple[np.ndarray, np.ndarray]:
    answered = confidence >= thresholds[:, None]
    return answered.sum(1), (answered & ~right).sum(1)


def _rows_needed(
    trained: tuple[Floats, Bools], thresholds: Floats, min_accuracy: float, risk: float
) -> int | None:
    """To pass about four times in five, were the training rows the truth."""
    answered, wrong = _counts(*trained, thresholds)
    error, share = wrong / answered.clip(min=1), answered / len(trained[0])
    hopeful = (error < 1 - min_accuracy) & (share >= 0.05)
    if not hopeful.any():
        return None
    error, share = error[hopeful], share[hopeful]
    spread = -ndtri(risk) * math.sqrt(min_accuracy * (1 - min_accuracy))
    spread += ndtri(0.8) * np.sqrt(error * (1 - error))
    flawless = math.log(risk) / math.log(min_accuracy)
    return math.ceil(
        (np.maximum((spread / (1 - min_accuracy - error)) ** 2, flawless) / share).min()
    )
