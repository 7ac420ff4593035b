"""The input encoder: a few features of a request, which tell who is good at it.

The features are a linear map of the request's measures. A text's are its traits that vary, and a
forecast of the experts' qualities. Those of an image or of numbers are principal directions. An
input gives zeros if it is missing, unreadable, or of another form than most that training saw.

Invariant: a training row's forecast comes from the folds that left it out, so it never reads the
row's own label.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from typing import Any, Self

import numpy as np

from fuser.arrays import Floats, Ints, correlation, standard_errors
from fuser.input_measures import (
    GRAMS,
    NO_PROBES,
    PROBES,
    SENTENCES,
    TRAITS,
    Chat,
    ChatVocabulary,
    Embed,
    Query,
    form_of,
    measure,
)
from fuser.ridge import out_of_fold_ridge
from fuser.selection import FOLDS
from fuser.vocabulary import Vector, table_of

LIMIT = 3  # on the size of a feature
AT_ONCE = 256  # queries, whose images are all in memory together

MIN_ROWS, MAX_ROWS = 64, 10_000
SPREAD = 0.5  # half that of other features: the outputs should count for more than the input
MIN_TRAIT_SPREAD = 0.25  # or a trait that hardly varied would be huge in the first odd request

MAX_DIRECTIONS = 8  # of a text's forecast
CLEAR_SIGNAL = 2.5  # standard errors of a direction's correlation with what it forecasts
DIMENSIONS = 32  # principal directions of an image or of numbers


@dataclass(frozen=True)
class InputEncoder:
    """Maps a request to a few numbers."""

    form: str = "none"
    projection: Floats = field(default_factory=lambda: np.zeros((0, 0)))  # [measures, dimensions]
    centre: Floats = field(default_factory=lambda: np.zeros(0))  # [dimensions]
    traits: tuple[str, ...] = ()
    probes: Floats = field(default_factory=lambda: NO_PROBES)  # if it needs a sentence encoder
    vocabulary: ChatVocabulary | None = None

    @classmethod
    def blank(cls) -> Self:
        return cls()

    def __call__(self, queries: Iterable[Query], embed: Embed | None = None) -> Floats:
        """Return the features, [queries, dimensions]."""
        if not self.centre.size:
            return np.zeros((sum(1 for _ in queries), 0))
        remaining = iter(queries)
        parts: list[Floats] = [np.zeros((0, len(self.centre)))]
        while batch := list(islice(remaining, AT_ONCE)):
            parts.append(self._encode(batch, embed))
        return np.concatenate(parts)

    def _encode(self, queries: Sequence[Query], embed: Embed | None) -> Floats:
        features = np.zeros((len(queries), len(self.centre)))
        rows = measure(self.form, self.traits, queries, self.vocabulary, embed)
        for row, (positions, values) in rows.items():
            features[row] = (values @ self.projection[positions] - self.centre).clip(-LIMIT, LIMIT)
        return features


@dataclass(frozen=True)
class _Fit:
    """An encoder, with the features of the rows that it was fitted on."""

    encoder: InputEncoder
    features: Floats

    @classmethod
    def centred(cls, encoder: InputEncoder, projection: Floats, features: Floats) -> "_Fit":
        centre = features.mean(0)
        encoder = replace(encoder, projection=projection.astype(np.float32), centre=centre)
        return cls(encoder, (features - centre).clip(-LIMIT, LIMIT))


def fit_input_encoder(
    queries: Iterable[Query], quality: Floats, seed: int, embed: Embed | None = None
) -> tuple[InputEncoder, Floats]:
    """Fit an encoder, and return it with the features of all the queries.

    `quality` is [rows, experts], for the first queries. The others have no say in the encoder.
    """
    remaining = iter(queries)
    count = min(len(quality), MAX_ROWS)
    by_form: dict[str, dict[int, Any]] = defaultdict(dict)
    for place, query in enumerate(islice(remaining, count)):
        item, _ = query
        if item and (form := form_of(item)) == GRAMS:
            by_form[form][place] = query
        elif item:  # images are not kept, since they would fill memory
            for row in measure(form, (), [query]).values():
                by_form[form][place] = row.values
    form, rows = max(by_form.items(), key=lambda entry: len(entry[1]), default=("none", {}))
    places = np.array(list(rows), int)
    fit = None
    if len(rows) >= MIN_ROWS and form == GRAMS:
        fit = _words_or_sentences(list(rows.values()), quality[places], places % FOLDS, embed)
    elif len(rows) >= MIN_ROWS:
        table = np.stack(list(rows.values()))
        projection = SPREAD * _principal_directions(table, seed)
        fit = _Fit.centred(InputEncoder(form), projection, table @ projection)
    if fit is None or not fit.features.any():
        return InputEncoder.blank(), np.zeros((count + sum(1 for _ in remaining), 0))
    features = np.zeros((count, fit.features.shape[1]))
    features[places] = fit.features
    return fit.encoder, np.concatenate([features, fit.encoder(remaining, embed)])


def _words_or_sentences(
    texts: list[Query], quality: Floats, folds: Ints, embed: Embed | None
) -> _Fit:
    """Fit on grams, and on the sentence encoder if there is one. Return the better fit."""
    vocabulary = ChatVocabulary.fit([Chat.of(item or "", options) for item, options in texts])
    encoder = InputEncoder(GRAMS, vocabulary=vocabulary)
    rows = measure(GRAMS, [*TRAITS], texts, vocabulary).values()
    plain, gains = _fit_texts(encoder, rows, len(vocabulary), quality, folds)
    if embed is None:
        return plain
    encoder = InputEncoder(SENTENCES, probes=embed(PROBES))
    rows = measure(SENTENCES, [*TRAITS], texts, embed=embed).values()
    rich, own_gains = _fit_texts(encoder, rows, 2 * encoder.probes.shape[1], quality, folds)
    # A model slows every request, so it has to be clearly better.
    return rich if standard_errors(own_gains - gains) > 2 else plain


def _fit_texts(
    encoder: InputEncoder, rows: Iterable[Vector], width: int, quality: Floats, folds: Ints
) -> tuple[_Fit, Floats]:
    """Fit on rows of every trait and then `width` measures. Also return the forecast's gains."""
    from scipy.sparse import diags_array

    table = table_of(rows, len(TRAITS) + width)
    traits = table[:, : len(TRAITS)].toarray()
    varies = np.ptp(traits, axis=0) > 0
    table = table[:, np.flatnonzero([*varies, *[True] * width])]
    traits = traits[:, varies]
    evened = SPREAD / np.maximum(traits.std(0), MIN_TRAIT_SPREAD)
    scale = np.concatenate([evened, np.ones(width)])
    regression = Regression.fit(table @ diags_array(scale), quality, folds)
    # The forecast's directions keep their proportions, since the later ones say less.
    stress = 1 / max(regression.features.std(0), default=1)
    projection = np.hstack([np.eye(len(scale), len(evened)), regression.projection * stress])
    features = np.hstack([traits * evened, regression.features * stress])
    encoder = replace(encoder, traits=tuple(compress(TRAITS, varies)))
    return _Fit.centred(encoder, projection * scale[:, None], features), regression.gains


@dataclass(frozen=True)
class Regression:
    """A ridge regression's forecast of the experts' qualities, in the directions where it holds.

    The texts' own principal directions would not do. One telling word is lost among them, and from
    a few hundred rows a planner learns their noise.
    """

    projection: Floats  # [measures, directions]; no directions where it forecasts nothing
    features: Floats  # [rows, directions]
    gains: Floats  # [rows]: the squared error that it saves over each expert's mean

    @classmethod
    def fit(cls, table: Any, quality: Floats, folds: Ints) -> Self:
        """Regress `quality`, [rows, experts], on a sparse `table`, [rows, measures]."""
        wanted = quality - quality.mean(0)
        wanted = wanted / (wanted.std() or 1)
        if not (table.shape[1] and wanted.any()):
            return cls(np.zeros((table.shape[1], 0)), wanted[:, :0], np.zeros(len(wanted)))
        weights, forecasts = out_of_fold_ridge(table, wanted, folds)
        directions = np.linalg.svd(forecasts, full_matrices=False)[2][:MAX_DIRECTIONS].T
        forecast, actual = forecasts @ directions, wanted @ directions
        kept = correlation(forecast, actual) * np.sqrt(len(actual)) > CLEAR_SIGNAL
        gains = (actual**2 - (actual - forecast) ** 2)[:, kept].sum(1)
        projection = weights @ directions[:, kept]
        return cls(projection, forecast[:, kept] + table.mean(0) @ projection, gains)


def _principal_directions(table: Floats, seed: int) -> Floats:
    """Return the [measures, directions] in which the rows vary most, scaled to a spread of 1."""
    from sklearn.utils.extmath import randomized_svd

    spread = table.std(0)
    scale = np.divide(1, spread, out=np.zeros(len(spread)), where=spread > 1e-12)
    if len(scale) <= DIMENSIONS or not scale.any():
        return np.eye(len(scale), min(len(scale), DIMENSIONS)) * scale[:, None]
    _, strengths, directions = randomized_svd(table * scale, DIMENSIONS, random_state=seed)
    # There may be fewer real directions than we ask for.
    projection = directions.T * scale[:, None] * (strengths > strengths[0] * 1e-6)
    spread = (table @ projection).std(0)
    return projection / np.maximum(spread, spread.max() / 1000)
