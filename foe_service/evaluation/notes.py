"""Remarks on what an evaluation's figures cover."""

from foe_service.bundle.bundle import Bundle
from frugal.replay import Priced

MAX_LISTED = 5


def gap_notes(bundle: Bundle, rows: Priced) -> list[str]:
    """A call that was never made is a gap. One that failed is a fact about its expert."""
    asked, seen = rows.examples.asked, rows.examples.evidence.seen
    missing = [] if rows.missing is None else rows.missing.sum(0).tolist()
    notes = []
    if gaps := _listed(bundle.columns, missing):
        notes.append(
            f"Never asked, of {len(rows)} rows: {gaps}. Such an expert's own figures cover only "
            "its other rows. The rest cover all rows. `foe collect` fills the gaps."
        )
    if failures := _listed(bundle.columns, (asked & ~seen & ~rows.stand_ins).sum(0).tolist()):
        notes.append(f"Asked, and gave nothing usable: {failures}. Those calls are charged.")
    return notes


def training_notes(bundle: Bundle, rows: Priced) -> list[str]:
    training, notes = bundle.training, gap_notes(bundle, rows)
    if uneven := _listed(bundle.columns, rows.stand_ins.sum(0).tolist()):
        notes.append(
            f"The rows with these gaps are unlike the others: {uneven}. Training assumes that the "
            "expert knows nothing there, so quality may be understated; `foe collect` fills "
            "the gaps."
        )
    if rows.gaps.any():
        notes.append(
            "Costs allow for the calls that were never made. Quality cannot, so it may be "
            "understated; `foe collect` fills the gaps."
        )
    if others := training["rows"] - training["measured_rows"]:
        notes.append(
            f"Quality is measured on {len(rows)} labelled rows. Training also learnt from {others} "
            "with no label, or not picked at random."
        )
    if unanswered := training["unanswered_rows"]:
        notes.append(f"No figure covers the {unanswered} rows on which no expert gave an answer.")
    return notes


def _listed(names: list[str], counts: list[int]) -> str:
    pairs = sorted((p for p in zip(counts, names, strict=False) if p[0]), key=lambda p: -p[0])
    listed = ", ".join(f"{name} on {count}" for count, name in pairs[:MAX_LISTED])
    return listed + (f", and {len(pairs) - MAX_LISTED} more" if len(pairs) > MAX_LISTED else "")
