"""A cheap sketch of the input, from which fusers and planners can tell who is good at it.

Texts become hashed words and word pairs, images a grey thumbnail, and numbers stay as they are.
Each is then projected on its principal directions. A missing or unreadable input sketches as zeros.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Self
from zlib import crc32

import numpy as np

from experts.inputs import image_of, text_of
from experts.types import Input
from fuser.arrays import Floats, Ints

DIMENSIONS = 32
BUCKETS = 2**14
MOST_CHARACTERS = 4000
MOST_ROWS = 10_000
THUMBNAIL = (8, 8)
_TOKEN = re.compile(r"\w+|[^\w\s]")

Sparse = tuple[Ints, Floats]  # positions, and the values there


def _form(item: Input) -> str:
    if isinstance(item, dict):
        return "image"
    return "text" if text_of(item) is not None else f"{len(item)} numbers"


def _measure(item: Input) -> Sparse | None:
    if (text := text_of(item)) is not None:
        words = _TOKEN.findall(text[:MOST_CHARACTERS].casefold())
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
class Sketch:
    form: str
    projection: Floats  # [measures, dimensions]
    centre: Floats  # [dimensions]

    @classmethod
    def blank(cls) -> Self:
        return cls("none", np.zeros((0, 0)), np.zeros(0))

    @classmethod
    def fit(cls, inputs: Iterable[Input | None], seed: int) -> Self:
        from scipy.sparse import csr_array, diags_array
        from sklearn.decomposition import TruncatedSVD

        by_form = defaultdict(list)
        for item in islice(inputs, MOST_ROWS):
            if item and (row := _measure(item)):
                by_form[_form(item)].append(row)
        form, rows = max(by_form.items(), key=lambda entry: len(entry[1]), default=("none", []))
        if len(rows) < 2 * DIMENSIONS:
            return cls.blank()
        width = BUCKETS if form == "text" else len(rows[0][0])
        starts = np.cumsum([0, *(len(positions) for positions, _ in rows)])
        positions, values = (np.concatenate(part) for part in zip(*rows, strict=True))
        table = csr_array((values, positions, starts), (len(rows), width))
        if form == "text":  # inverse document frequency, leaving out what occurs only once
            counts = np.bincount(positions, minlength=width)
            scale = np.log(len(rows) / np.maximum(counts, 1)) * (counts > 1)
        else:
            spread = table.toarray().std(0)
            scale = np.divide(1, spread, out=np.zeros(width), where=spread > 1e-12)
        if not scale.any():
            return cls.blank()
        projection = np.diag(scale) if width <= DIMENSIONS else None
        if projection is None:
            svd = TruncatedSVD(DIMENSIONS, random_state=seed).fit(table @ diags_array(scale))
            projection = svd.components_.T * scale[:, None]
        sketches = table @ projection
        # Half the spread of other features: the outputs should count for more than the input.
        spread = 2 * np.maximum(sketches.std(0), sketches.std(0).max() / 1000 + 1e-12)
        return cls(form, (projection / spread).astype(np.float32), sketches.mean(0) / spread)

    def __call__(self, item: Input | None) -> Floats:
        """[dimensions]"""
        if item and self.centre.size and _form(item) == self.form and (row := _measure(item)):
            positions, values = row
            return (values @ self.projection[positions] - self.centre).clip(-3, 3)
        return np.zeros(len(self.centre))
