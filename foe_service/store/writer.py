"""A gateway's one thread for writing to the store, so that no reply waits for a database.

What is handed over is gathered into batches, each written in one transaction. A batch that fails is
tried again until it succeeds, and counts once. Meanwhile records wait in memory, up to a limit.
Those beyond it are counted and reported as lost; their amounts still reach the accounts. So is a
record that the database will never take, which would otherwise hold up all that follow.
"""

import logging
import math
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import Event, Lock, Thread
from typing import Any, TypeVar

import sqlalchemy as sa

from foe_service.core.errors import StoreError
from foe_service.store import schema
from foe_service.store.accounts import Amounts, Total, Transaction
from foe_service.store.database import Store, insert, upsert
from foe_service.store.events import add_event

log = logging.getLogger(__name__)

T = TypeVar("T")
Change = Callable[[Transaction], object]

GATHER_S = 0.1
RETRY_S = 0.5
HEARTBEAT_S = 1
MAX_HISTORIES = 20_000  # in a batch
CLOSE_WITHIN_S = 15
REMIND_S = 60
MAX_WAITING_BYTES = 200_000_000
BATCH_BYTES = 2_000_000
ROW_BYTES = 1000  # what a row takes beside its record
_REFUSED = object()


@dataclass
class _Batch:
    """What one transaction writes."""

    number: int
    requests: list[dict[str, Any]] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    histories: dict[str, dict[str, Any]] = field(default_factory=dict)  # by digest
    amounts: Amounts = field(default_factory=lambda: defaultdict(float))
    size: int = 0
    lost: int = 0
    closed: bool = False  # it is being written, or may have been

    @property
    def records(self) -> int:
        return len(self.requests) + len(self.changes)

    def steps(self, row_by_row: bool) -> list[Change]:
        groups = [[row] for row in self.requests] if row_by_row else [self.requests]
        return [*(partial(_insert, rows) for rows in groups), self._file_histories, *self.changes]

    def _file_histories(self, transaction: Transaction) -> None:
        upsert(transaction.connection, schema.histories, list(self.histories.values()))


def _insert(requests: list[dict[str, Any]], transaction: Transaction) -> None:
    insert(transaction.connection, schema.requests, requests)


class Writer:
    """Takes writes from any thread, and never blocks it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._failure: str | None = None  # of the last transaction
        self.lost = 0
        self.name = secrets.token_hex(8)
        self.holders: set[object] = set()  # while any holds a reservation, it writes every second
        self._written_at = -float("inf")
        self._numbers = count(1)
        self._batches: deque[_Batch] = deque()
        self._questions: list[tuple[Change, Future[Any]]] = []
        self._size = 0
        self._reminded = -float("inf")
        self._lock = Lock()
        self._wake = Event()
        self._closing = False
        self._thread = Thread(target=self._run, name="store", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> str | None:
        """Why the store cannot be written to just now."""
        return self._failure or ("it does not answer" if self.store.is_frozen else None)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(batch.records for batch in self._batches)

    def add(self, amounts: Mapping[Total, float], request: dict[str, Any] | None = None) -> None:
        """Queue amounts, and a request's row to be written in the same transaction."""
        with self._lock:
            batch = self._open_batch()
            for total, amount in amounts.items():
                batch.amounts[total] += amount if math.isfinite(amount) else 0
            if request and self._admit(batch, len(request["record"] or "")):
                batch.requests.append(request)

    def change(self, change: Change, size: int = 0) -> None:
        """Queue a change, to run after the requests that were added before it."""
        with self._lock:
            batch = self._open_batch()
            if self._admit(batch, size):
                batch.changes.append(change)

    def file(self, digest: str, history: str, is_urgent: bool, longer_s: float = 0) -> None:
        """Queue a conversation's history. While the store is down, those are not worth keeping."""
        if not self.failure:
            row = {"digest": digest, "time": time.time() + longer_s, "history": history}
            with self._lock:
                batch = self._open_batch()
                if len(batch.histories) < MAX_HISTORIES:
                    batch.histories[digest] = row
            if is_urgent:
                self._wake.set()

    def ask(self, question: Callable[[Transaction], T]) -> Future[T]:
        """Run a function after all that is waiting. Its result comes once it is committed."""
        future: Future[T] = Future()
        with self._lock:
            self._questions = [entry for entry in self._questions if not entry[1].cancelled()]
            self._questions.append((question, future))
        self._wake.set()
        return future

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(CLOSE_WITHIN_S)
        if self._batches:
            message = "The store is out of reach, so %d records and their spend are lost: %s"
            log.error(message, self.waiting, self.failure or "it does not answer")
        if not self._thread.is_alive():
            self.store.close()

    def _open_batch(self) -> _Batch:
        if not self._batches or self._batches[-1].closed or self._batches[-1].size > BATCH_BYTES:
            self._batches.append(_Batch(next(self._numbers)))
        return self._batches[-1]

    def _admit(self, batch: _Batch, size: int) -> bool:
        """Count a record toward the memory limit, or else as lost."""
        size += ROW_BYTES
        if self._size + size <= MAX_WAITING_BYTES:
            batch.size += size
            self._size += size
            return True
        self.lost += 1
        batch.lost += 1
        if time.monotonic() > self._reminded + REMIND_S:
            self._reminded = time.monotonic()
            log.error("Too many records wait for the store, so new ones are lost: %d", self.lost)
        return False

    def _run(self) -> None:
        while self._batches or not self._closing:
            if len(self._batches) < 2:
                self._wake.wait(GATHER_S)
            self._wake.clear()
            if not self._write_next():
                if self._closing and not self._write_next():
                    return
                time.sleep(RETRY_S)

    def _write_next(self) -> bool:
        with self._lock:
            shows_life = self.holders and time.monotonic() > self._written_at + HEARTBEAT_S
            if not (self._batches or self._questions or shows_life):
                return True
            batch = self._batches[0] if self._batches else self._open_batch()
            batch.closed, self._written_at = True, time.monotonic()
            asked = []
            if len(self._batches) == 1 or self._failure:
                asked, self._questions = self._questions, []
        asked = [entry for entry in asked if entry[1].set_running_or_notify_cancel()]
        try:
            answers, refused = self._commit(batch, [question for question, _ in asked])
        except Exception as error:
            self._note_failure(error)
            for _, future in asked:
                future.set_exception(StoreError(self.failure))
            return False
        with self._lock:
            self._size -= self._batches.popleft().size
        self.lost += refused
        for (_, future), answer in zip(asked, answers, strict=True):
            if answer is _REFUSED:
                future.set_exception(StoreError("the store has refused this"))
            else:
                future.set_result(answer)
        if self._failure:
            self._failure = None
            log.info("The store is back")
        return True

    def _commit(self, batch: _Batch, questions: list[Change]) -> tuple[list[object], int]:
        """Return the answers, and how many records were refused.

        After a failure each step runs apart, so that a bad one can be left out.
        """
        run = _apart if self._failure else _together
        with self.store.writing() as connection:
            transaction, refused = Transaction(connection), 0
            if self._is_new(transaction, batch):
                transaction.amounts |= batch.amounts
                steps = batch.steps(row_by_row=run is _apart)
                refused = [run(step, transaction) for step in steps].count(_REFUSED)
                causes = {"while the store was out of reach": batch.lost}
                for cause, lost in (causes | {"since the store refused them": refused}).items():
                    if lost:
                        message = f"{lost} records were lost {cause}"
                        add_event(connection, None, "lost", "store", message)
            answers = [run(question, transaction) for question in questions]
            transaction.write_amounts()
        return answers, refused

    def _is_new(self, transaction: Transaction, batch: _Batch) -> bool:
        writers, connection = schema.writers, transaction.connection
        if self._failure:
            last = writers.select().where(writers.c.writer == self.name)
            row = connection.execute(last).first()
            if row and row.batch == batch.number:
                return False
        upsert(connection, writers, [{"writer": self.name, "batch": batch.number}])
        return True

    def _note_failure(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, StoreError) else type(error).__name__
        if not self._failure or time.monotonic() > self._reminded + REMIND_S:
            self._reminded = time.monotonic()
            message = "The store cannot be written to, and %d records wait for it: %s"
            log.error(message, self.waiting, cause, exc_info=not isinstance(error, StoreError))
        self._failure = cause


def _together(step: Change, transaction: Transaction) -> object:
    return step(transaction)


def _apart(step: Change, transaction: Transaction) -> object:
    """Run a step. If it fails by its own fault, undo it and return _REFUSED."""
    savepoint = transaction.connection.begin_nested()
    try:
        answer = step(transaction)
    except Exception as error:
        is_bad_data = isinstance(error, sa.exc.IntegrityError | sa.exc.DataError)
        if isinstance(error, sa.exc.DBAPIError) and not is_bad_data:
            raise
        savepoint.rollback()
        log.error("The store has refused a record, which is lost: %s", type(error).__name__)
        return _REFUSED
    savepoint.commit()
    return answer
