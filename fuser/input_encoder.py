"""Cheap features of the input, from which fusers and planners can tell who is good at it.

Texts become hashed words and word pairs, images a grey thumbnail, and numbers stay as they are.
Each is then projected on its principal directions. A missing or unreadable input gives zeros.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, Self
from zlib import crc32

import numpy as np

from experts.core.inputs import image_of, text_of
from experts.core.types import Input
from fuser.arrays import Floats, Ints

DIMENSIONS = 32
BUCKETS = 2**14
MAX_CHARACTERS = 4000
MAX_ROWS = 10_000
THUMBNAIL = (8, 8)
_TOKEN = re.compile(r"\w+|[^\w\s]")

Sparse = tuple[Ints, Floats]  # positions, and the values there


def _form(item: Input) -> str:
    if isinstance(item, dict):
        return "image"
    return "text" if text_of(item) is not None else f"{len(item)} numbers"


def _measure(item: Input) -> Sparse | None:
    if (text := text_of(item)) is not None:
        words = _TOKEN.findall(text[:MAX_CHARACTERS].casefold())
        grams = [*words, *map(" ".join, pairwise(words)), f"length {len(text).bit_length()}"]
        buckets = sorted({crc32(gram.encode(errors="replace")) % BUCKETS for gram in grams})
        return np.array(buckets), np.full(len(buckets), len(buckets) ** -0.5)
    if isinstance(item, dict):
        try:
            values = np.asarray(image_of(item).convert("L").resize(THUMBNAIL), float).ravel()
        except Exception:  # the experts will say what is wrong with it
            return None
    else:
        values = np.array(item, float)
    return np.arange(len(values)), values


@dataclass(frozen=True)
class InputEncoder:
    """Maps an input to a few numbers."""

    form: str
    projection: Floats  # [measures, dimensions]
    centre: Floats  # [dimensions]

    @classmethod
    def blank(cls) -> Self:
        return cls("none", np.zeros((0, 0)), np.zeros(0))

    @classmethod
    def fit(cls, inputs: Iterable[Input | None], seed: int) -> tuple[Self, dict[int, Floats]]:
        """The encoder, and by position the features of the inputs that it was fitted on."""
        from scipy.sparse import csr_array

        by_form: dict[str, dict[int, Sparse]] = defaultdict(dict)
        for position, item in enumerate(islice(inputs, MAX_ROWS)):
            if item and (row := _measure(item)):
                by_form[_form(item)][position] = row
        form, rows = max(by_form.items(), key=lambda entry: len(entry[1]), default=("none", {}))
        if len(rows) < 2 * DIMENSIONS:
            return cls.blank(), {}
        starts = np.cumsum([0, *(len(columns) for columns, _ in rows.values())])
        columns, values = (np.concatenate(part) for part in zip(*rows.values(), strict=True))
        width = BUCKETS if form == "text" else int(starts[1])
        table = csr_array((values, columns, starts), (len(rows), width))
        projection, features = (_project_texts if form == "text" else _project_numbers)(table, seed)
        if not features.std(0).any():
            return cls.blank(), {}
        # Half the spread of other features: the outputs should count for more than the input.
        spread = 2 * np.maximum(features.std(0), features.std(0).max() / 1000)
        centre = features.mean(0) / spread
        own = dict(zip(rows, (features / spread - centre).clip(-3, 3), strict=True))
        return cls(form, (projection / spread).astype(np.float32), centre), own

    def __call__(self, item: Input | None) -> Floats:
        """[dimensions]"""
        if item and self.centre.size and _form(item) == self.form and (row := _measure(item)):
            positions, values = row
            return (values @ self.projection[positions] - self.centre).clip(-3, 3)
        return np.zeros(len(self.centre))


def _project_numbers(table: Any, seed: int) -> tuple[Floats, Floats]:
    spread = table.toarray().std(0)
    scale = np.divide(1, spread, out=np.zeros(len(spread)), where=spread > 1e-12)
    projection = np.diag(scale) if len(scale) <= DIMENSIONS else _principal(table, scale, seed)[0]
    return projection, table @ projection


def _project_texts(table: Any, seed: int) -> tuple[Floats, Floats]:
    counts = np.bincount(table.indices, minlength=BUCKETS)
    rarity = np.log(table.shape[0] / np.maximum(counts, 1)) * (counts > 1)
    projection, strengths = _principal(table, rarity, seed)
    # A text bends the directions toward its own rare words, so its features come out larger than a
    # new text's would, and a budget calibrated on such features is missed. Take its own part out.
    own_part = (table.power(2) @ rarity**2)[:, None] / strengths**2
    return projection, (table @ projection) * (1 - own_part).clip(min=0)


def _principal(table: Any, scale: Floats, seed: int) -> tuple[Floats, Floats]:
    from scipy.sparse import diags_array
    from sklearn.utils.extmath import randomized_svd

    _, strengths, directions = randomized_svd(
        table @ diags_array(scale), DIMENSIONS, random_state=seed
    )
    # Texts from a few templates have fewer real directions than we ask for.
    real = strengths > strengths[0] * 1e-6
    return directions.T * scale[:, None] * real, np.where(real, strengths, np.inf)
