"""One merge, from an open lineup to a finished folder."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from experts.local.provenance import write_note
from experts.merging.draft import drafting, files_in, require_free
from experts.merging.job import Job
from experts.merging.methods import METHODS
from experts.merging.recipe import Example, Recipe
from experts.merging.sources import Lineup
from experts.merging.writing import write_model

log = logging.getLogger(__name__)


def merge(
    recipe: Recipe,
    lineup: Lineup,
    folder: Path,
    examples: Sequence[Sequence[Example]] = (),
    shared_examples: Sequence[Example] = (),
) -> None:
    started, method = time.perf_counter(), METHODS[recipe.method]
    require_free(folder, (path for model in lineup.companions.donors for path in model.folders))
    if method.same_shapes:
        lineup.require_same_shapes()
    _warn_of_idle_filters(recipe, lineup)
    with drafting(folder) as draft:
        job = Job(method, lineup, recipe.models, draft, examples, shared_examples)
        if rule := method.run(job):
            write_model(lineup, rule, draft)
        note = {
            "models": [model.name for model in lineup.models],
            "base_model": lineup.base and lineup.base.name,
            **job.note,
            "files": files_in(draft),
        }
        write_note(draft, recipe.method, time.perf_counter() - started, **note)


def _warn_of_idle_filters(recipe: Recipe, lineup: Lineup) -> None:
    """A recipe written for another architecture would otherwise merge with its fallbacks."""
    given = (piece.parameters.values() for pieces in recipe.models for piece in pieces)
    for text in sorted({c.filter for settings in given for clauses in settings for c in clauses}):
        if not any(text in name for name in lineup.names):
            log.warning("The filter %r is in no tensor's name, so it has no effect", text)
