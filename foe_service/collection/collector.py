"""`foe collect`: ask every expert about every example, once for each of its `samples`."""

import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from experts.core.inputs import is_chat
from foe_service.collection.journal import open_journal
from foe_service.collection.judge import JudgeQueue
from foe_service.collection.run import Collected, Run
from foe_service.collection.table import Cell, RecordTable
from foe_service.config.loader import JUDGE, Config
from foe_service.core.aio import run_alone
from foe_service.core.errors import InputError, suggestion
from foe_service.core.files import private
from foe_service.data.formats.prompts import CHAT_AS_TEXT
from foe_service.data.records import Record
from foe_service.data.sources import Source
from foe_service.data.tables.layout import listing
from foe_service.data.unread import report_unread
from foe_service.pool.pool import start_pool

log = logging.getLogger(__name__)


def collect(
    config: Config,
    examples: Source,
    destination: Path,
    max_spend: float = math.inf,
    refresh: Collection[str] = (),
    retry_nulls: bool = False,
) -> Collected:
    live = [name for name, spec in config.experts.items() if spec.kind]
    if not live and not config.judge:
        raise config.error(("experts",), "no expert has a `kind`, so there is nobody to ask")
    for name in set(refresh) - set(live) - ({JUDGE} if config.judge else set()):
        raise InputError(
            f"--refresh: no expert with a `kind` is called {name!r}{suggestion(name, live)}"
        )
    if (logged := examples.logged_as) is not None and logged not in config.experts:
        hint = suggestion(logged, config.experts)
        raise InputError(f"--logged-as: no expert is called {logged!r}{hint}")
    if examples.logged_models and logged is None:
        raise InputError("--logged-model needs --logged-as, to name the expert")
    table = RecordTable(config, examples, destination)
    if logged is not None:
        _check_log(table.rows, examples, getattr(config.experts[logged], "model", None))
    if examples.reads_answers:
        _check_no_answer_shown(table.rows)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with private(destination, examples.store is not None), open_journal(destination) as journal:
        table.resume(journal)
        if retry_nulls:
            table.forget_nulls(live)
        wanted = table.wanted(refresh)
        for name in filter(table.unable, live):
            message = "%s is not asked about %d rows, which have what its `supports` does not list"
            log.warning(f"{message}; add it there if the model has it", name, table.unable(name))
        if needed := [name for name in live if wanted[name]]:
            log.info("Starting %s", ", ".join(needed))
        pool = start_pool(config, needed)
        queue = JudgeQueue(table, journal, JUDGE in refresh, retry_nulls) if config.judge else None
        if queue and (pool or queue.wanted()):
            pool |= start_pool(queue.config, [JUDGE])
        with tqdm(total=sum(map(_count, wanted.values())), unit="call", mininterval=1) as progress:
            run = Run(pool, table, queue, journal, progress, max_spend, refresh)
            work = {name: wanted[name] for name in needed}
            run_alone(run.ask_and_judge(work, queue) if queue else run.ask(work))
        if queue:
            queue.fill_scores()
        table.write()
        report_unread(table.questions.values(), config)
        missing = {name: _count(own) for name, own in table.wanted(refresh).items()}
        missing |= {JUDGE: len(queue.wanted())} if queue else {}
        # The journal of an unfinished refresh is what tells the new answers from the old.
        if not any(missing[name] for name in refresh):
            journal.clear()
    return run.tally(sum(missing.values()))


def _check_log(rows: Sequence[Record], examples: Source, own_model: str | None) -> None:
    """Refuse to count as an expert's the replies of another model than its own."""
    if not (logged := [row for row in rows if row.uncut]):
        raise InputError(
            f"{rows[0].path}: --logged-as needs chats that end in an assistant message; "
            "add each reply to its `messages`, or leave the flag out"
        )
    models = sorted({str(model) for row in logged if (model := row.extra.get("model"))})
    for model in set(examples.logged_models) - set(models):
        raise InputError(f"--logged-model: no row has the model {model!r}, only {listing(models)}")
    names = {_undated(model) for model in [*models, own_model] if model}
    if len(names) > 1 and not examples.logged_models:
        raise InputError(
            f"{rows[0].path}: its replies are from {listing(models)}; pass --logged-model for each "
            f"model that counts as {examples.logged_as}, which is then asked about the other rows"
        )


def _undated(model: str) -> str:
    """Return a model's name without its provider, or the date of its snapshot."""
    return re.sub(r"-(\d{4}-?\d\d-?\d\d|latest)$", "", model.rpartition("/")[2]).casefold()


def _check_no_answer_shown(rows: Sequence[Record]) -> None:
    for row in (row for row in rows if not row.fingerprints):
        chat: Any = row.input
        if isinstance(chat, str) and CHAT_AS_TEXT.match(chat):
            raise row.error(
                "its input looks like a chat, but is not JSON, so the experts would be shown any "
                "answer in it; save the column as JSON, or pass --whole-chat"
            )
        if is_chat(chat) and chat[-1]["role"] == "assistant":
            raise row.error(
                "the experts would be shown the assistant message that ends its chat. If that is "
                "an answer, pass --logged-as NAME or set `answer_pattern`. If whole conversations "
                "are the input, pass --whole-chat"
            )


def _count(wanted: Mapping[str, list[Cell]]) -> int:
    return sum(map(len, wanted.values()))
