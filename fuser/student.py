"""The student: a linear model from a request's input to its answer, which is a free expert.

It reads a text's grams and perhaps a sentence encoder's vector, or else a list of numbers. For
labels it is a support vector machine, whose margins are scaled to be log-odds. For a number it is a
ridge regression.

Invariant: a training row's output comes from a fold that left the row out. So the fuser and the
planner learn how far the student can be trusted on new inputs.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np
from scipy.special import expit, log_softmax, softmax

from experts.core.inputs import media_in
from experts.core.types import Output
from fuser.arrays import Array, Floats, Ints, minimise, pick, standard_errors
from fuser.input_measures import (
    GRAMS,
    IMAGE,
    NO_PROBES,
    PROBES,
    Chat,
    ChatVocabulary,
    Embed,
    Query,
    dense,
    form_of,
    joined,
    sentence_vectors,
)
from fuser.tasks.multilabel import jaccard
from fuser.vocabulary import MAX_GRAMS, Vector, table_of

MIN_ROWS = 40
MAX_TUNING_ROWS, TUNING_FOLDS = 3000, 4
MAX_WEIGHTS = 6_000_000  # grams × labels, which bounds a bundle's size
STRENGTHS = (2, 0.3, 12)  # the inverse penalties to try, the likeliest first
CLEAR_SIGNAL = 3  # standard errors, by which it must beat giving every input the same answer
SENTENCE_WEIGHT = 1.5  # of an encoder's vector, beside 1 for the grams
NEVER = -3.0  # the margin of a label that no training row has
LABELS_GIVEN = 8  # in an output's probabilities
# An input is strange if it is less familiar than this share of what a rare training input is.
RARE, STRANGE = 0.02, 0.9


class Guess(NamedTuple):
    """What the student says of one input."""

    output: Output
    is_strange: bool  # the input is unlike those of training, so a real expert should answer


class StudentSummary(TypedDict):
    """What the student learnt from, and how good it is alone, by cross-validation."""

    rows: int
    examples: int  # of those, the ones that no expert was asked about
    quality: float
    quality_of_half: float  # had it learnt from half as many rows
    encoder_gain: float | None  # what the config's sentence encoder added to the words


@dataclass(frozen=True)
class NumberScale:
    """Puts lists of numbers on one scale."""

    mean: Floats
    spread: Floats

    @classmethod
    def fit(cls, rows: Sequence[Floats]) -> Self:
        spread = np.std(rows, axis=0)
        return cls(np.mean(rows, axis=0), np.where(spread > 1e-12, spread, 1))

    def __len__(self) -> int:
        return len(self.mean)

    def vector(self, numbers: Floats) -> Vector:
        return dense(((numbers - self.mean) / self.spread).clip(-8, 8) / np.sqrt(len(self)))

    def familiarity(self, numbers: Floats, is_fitted: bool = False) -> tuple[float, float]:
        """Return how near they are to the usual, on the whole and at their farthest."""
        distances = abs(numbers - self.mean) / self.spread
        return float(1 / (1 + distances.mean())), float(1 / np.sqrt(1 + distances.max()))


@dataclass(frozen=True)
class Student:
    """Answers from the input alone."""

    answer: str  # what the task's answer is: "label", "labels" or "number"
    labels: tuple[str, ...]
    form: str  # of the inputs that it reads
    reader: ChatVocabulary | NumberScale
    least_familiar: Floats  # [2]: what an input must reach not to be strange
    weights: Floats  # [measures, scores]
    bias: Floats  # [scores]
    probes: Floats = field(default_factory=lambda: NO_PROBES)  # if it needs a sentence encoder

    @cached_property
    def version(self) -> str:
        return sha256(self.weights.tobytes()).hexdigest()[:12]

    def __call__(self, queries: Sequence[Query], embed: Embed | None = None) -> list[Guess | None]:
        """Guess each answer. An input of another form gets None."""
        items = _readable(queries, self.form)
        vectors = _vectors(self.reader, list(items.values()), embed if self.probes.size else None)
        guesses: list[Guess | None] = [None] * len(queries)
        for (place, item), (positions, values) in zip(items.items(), vectors, strict=True):
            scores = values.astype(np.float32) @ self.weights[positions] + self.bias
            guesses[place] = self.guess(scores, self.reader.familiarity(item))
        return guesses

    def guess(self, scores: Floats, familiarity: Any) -> Guess:
        return Guess(
            self._output(scores.astype(float)), bool((familiarity < self.least_familiar).any())
        )

    def _output(self, scores: Floats) -> Output:
        if self.answer == "number":
            return Output(value=float(f"{scores.item():.6g}"))
        chances = softmax(scores) if self.answer == "label" else expit(scores)
        given = np.argsort(-chances, kind="stable")[: max(LABELS_GIVEN, (chances > 0.5).sum())]
        probs = {self.labels[i]: round(chances.item(i), 5) for i in given.tolist()}
        if self.answer == "label":
            return Output(probs=probs)
        return Output(probs=probs, labels=[label for label in probs if probs[label] > 0.5])


def _readable(queries: Sequence[Query], form: str) -> dict[int, Any]:
    """Return the inputs of this form by their place, each as a chat or as numbers."""
    own = {i: (item, options) for i, (item, options) in enumerate(queries) if item}
    own = {i: (item, options) for i, (item, options) in own.items() if form_of(item) == form}
    if form != GRAMS:
        return {i: np.array(item, float) for i, (item, _) in own.items()}
    chats = {i: Chat.of(item, options) for i, (item, options) in own.items()}
    return {i: chat for i, chat in chats.items() if not any(map(media_in, chat.messages))}


def _vectors(reader: Any, items: Sequence[Any], embed: Embed | None) -> list[Vector]:
    vectors = list(map(reader.vector, items))
    if embed is None:
        return vectors
    sentences = (dense(SENTENCE_WEIGHT * each.values) for each in sentence_vectors(items, embed))
    return [joined(own, len(reader), more) for own, more in zip(vectors, sentences, strict=True)]


@dataclass(frozen=True)
class Lesson:
    """Rows to learn from, as a table."""

    answer: str
    scores: int  # how many the model gives
    table: Any  # [rows, measures], sparse
    truth: Array  # in the task's own form
    folds: Ints  # -1 for an example, which every fold learns from

    def take(self, rows: Any) -> Self:
        return replace(self, table=self.table[rows], truth=self.truth[rows], folds=self.folds[rows])

    def fit(self, strength: float) -> tuple[Floats, Floats]:
        """Return the weights and the bias."""
        from sklearn.linear_model import Ridge
        from sklearn.svm import LinearSVC

        if self.answer == "number":
            ridge = Ridge(1 / strength, solver="sparse_cg").fit(self.table, self.truth)
            return ridge.coef_[:, None], np.array([ridge.intercept_])
        weights = np.zeros((self.table.shape[1], self.scores), np.float32)
        machine = LinearSVC(C=strength, dual=True, tol=0.1, max_iter=100, random_state=0)
        table = self.table.astype(float)
        each = self._each_label()
        present = each.any(0)
        bias = np.where(present, -NEVER, NEVER)
        with warnings.catch_warnings(action="ignore"):  # of few rows for a label, or of few steps
            if self.answer == "label" and present.sum() > 2:  # in one go, which is twice as quick
                machine.fit(table, self.truth)
                weights[:, present], bias[present] = machine.coef_.T, machine.intercept_
                return weights, bias
            for label in np.flatnonzero(present & ~each.all(0)):
                machine.fit(table, each[:, label])
                weights[:, label], bias[label] = machine.coef_[0], machine.intercept_[0]
        return weights, bias

    def left_out(self, strength: float, share: int = 1) -> Floats:
        """Score the rows that are in a fold, each by the others: by one in `share` of them."""
        scores, places = np.zeros((len(self.truth), self.scores)), np.arange(len(self.truth))
        for fold in np.unique(self.folds[self.folds >= 0]):
            weights, bias = self.take(places[self.folds != fold][::share]).fit(strength)
            scores[self.folds == fold] = self.table[self.folds == fold] @ weights + bias
        return scores[self.folds >= 0]

    def quality(self, scores: Floats) -> Floats:
        """Judge those scores, row by row."""
        truth = self.truth[self.folds >= 0]
        if self.answer == "number":
            return -((scores[:, 0] - truth) ** 2)
        return (
            jaccard(scores > 0, truth)
            if self.answer == "labels"
            else 1.0 * (scores.argmax(1) == truth)
        )

    def has_signal(self, scores: Floats) -> bool:
        """Return whether they tell which row has which answer, more than they do when shuffled."""
        wanted = (self.truth[:, None] if self.answer == "number" else self._each_label())[
            self.folds >= 0
        ]
        together = ((scores - scores.mean(0)) * (wanted - wanted.mean(0))).sum(1)
        return bool(standard_errors(together) > CLEAR_SIGNAL)

    def calibration(self, scores: Floats) -> tuple[float, float]:
        """Return the factor and the shift that turn those margins into log-odds."""
        truth = self.truth[self.folds >= 0]

        def surprise(terms: Floats) -> float:
            logits = scores * 4 * 2 ** terms[0] + terms[1]
            if self.answer == "label":
                total = -pick(log_softmax(logits, axis=1), truth).sum()
            else:
                total = (np.logaddexp(0, logits) - truth * logits).sum()
            # The penalty keeps the fit finite where no row is wrong.
            return float((total + terms @ terms) / len(truth))

        if self.answer == "number":
            return 1.0, 0.0
        log_factor, shift = minimise(surprise, 2).tolist()
        return 4 * 2**log_factor, shift

    def _each_label(self) -> Array:
        return (
            self.truth if self.answer == "labels" else self.truth[:, None] == np.arange(self.scores)
        )


class Taught(NamedTuple):
    """A student, with what it says of each row that is in a fold."""

    student: Student
    guesses: list[Guess | None]
    summary: StudentSummary


def teach(
    answer: str,
    labels: tuple[str, ...],
    queries: Sequence[Query],
    truth: Array,
    folds: Ints,
    embed: Embed | None = None,
    measured: int | None = None,
) -> Taught | None:
    """Fit a student, or return None if the inputs tell nothing of the answers.

    The rows are in random order, and those that are in a fold come first. Its summary judges it
    on the first `measured`, whose truth is no guess.
    """
    forms = Counter(form_of(item) for item, _ in queries if item)
    form = max(forms, key=forms.__getitem__, default=IMAGE)
    found = {} if form == IMAGE else _readable(queries, form)
    places, items = np.array(list(found), int), list(found.values())
    if len(items) < MIN_ROWS or len(set(folds[places]) - {-1}) < 2:
        return None
    scores = len(labels) or 1
    most = min(MAX_GRAMS, MAX_WEIGHTS // scores)
    reader = ChatVocabulary.fit(items, most) if form == GRAMS else NumberScale.fit(items)
    if not len(reader):
        return None

    def lesson_with(embed: Embed | None, *more: Chat) -> Lesson:
        width = len(reader) + (2 * embed(PROBES).shape[1] if embed else 0)
        table = table_of(_vectors(reader, [*items, *more], embed), width)
        named = np.eye(scores, dtype=bool) if answer == "labels" else np.arange(scores)
        own_truth = np.concatenate([truth[places], named[: len(more)]])
        return Lesson(
            answer, scores, table, own_truth, np.append(folds[places], [-1] * len(more)).astype(int)
        )

    tuned = _tune(lesson_with(None), lesson_with(embed) if embed and form == GRAMS else None)
    if tuned is None:
        return None
    embed = embed if tuned.uses_encoder else None
    # A label's own name is one more example of it, which counts where there are few.
    names = [Chat.of(label.replace("_", " "), None) for label in labels if form == GRAMS]
    lesson = lesson_with(embed, *names)
    left_out = lesson.left_out(tuned.strength)
    factor, shift = lesson.calibration(left_out)
    weights, bias = lesson.fit(tuned.strength)
    familiarity = np.array([reader.familiarity(item, is_fitted=True) for item in items])
    student = Student(
        answer=answer,
        labels=labels,
        form=form,
        reader=reader,
        least_familiar=STRANGE * np.quantile(familiarity, RARE, axis=0),
        weights=(factor * weights).astype(np.float32),
        bias=factor * bias + shift,
        probes=embed(PROBES) if embed else NO_PROBES,
    )
    guesses: list[Guess | None] = [None] * int((folds >= 0).sum())
    for place, own, known in zip(places, factor * left_out + shift, familiarity, strict=False):
        guesses[place] = student.guess(own, known)
    judged = slice(max(places.searchsorted(measured), 1) if measured else None)
    of_half = lesson.left_out(tuned.strength, share=2)
    summary = StudentSummary(
        rows=len(items),
        examples=len(items) - len(left_out),
        quality=float(lesson.quality(left_out)[judged].mean()),
        quality_of_half=float(lesson.quality(of_half)[judged].mean()),
        encoder_gain=tuned.encoder_gain,
    )
    return Taught(student, guesses, summary)


class _Tuned(NamedTuple):
    """The settings that cross-validation favours."""

    strength: float
    uses_encoder: bool
    encoder_gain: float | None


def _tune(plain: Lesson, with_encoder: Lesson | None) -> _Tuned | None:
    """Try the settings on some of the rows. None if those show no signal."""
    trial = _for_tuning(plain)
    scores, uses_encoder, encoder_gain = trial.left_out(STRENGTHS[0]), False, None
    if with_encoder:
        rich = _for_tuning(with_encoder)
        own = rich.left_out(STRENGTHS[0])
        gains = trial.quality(own) - trial.quality(scores)
        encoder_gain = float(gains.mean())
        if standard_errors(gains) > 2:  # a model slows every request, so it must be clearly better
            trial, scores, uses_encoder = rich, own, True
    if not trial.has_signal(scores):
        return None
    tried = [trial.quality(each) for each in (scores, *map(trial.left_out, STRENGTHS[1:]))]
    best = int(np.mean(tried, axis=1).argmax())
    is_clear = standard_errors(tried[best] - tried[0]) > 1
    return _Tuned(STRENGTHS[best if is_clear else 0], uses_encoder, encoder_gain)


def _for_tuning(lesson: Lesson) -> Lesson:
    """Return a part of it that is quick to try settings on."""
    part = lesson.take(slice(MAX_TUNING_ROWS))
    folds = np.where(part.folds >= 0, part.folds, np.arange(len(part.folds)))
    return replace(part, folds=folds % TUNING_FOLDS)
