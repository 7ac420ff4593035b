"""Writing findings as one self-contained page. The wording is in `templates/`."""

import logging
import os
from functools import cache, partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from foe_service.bundle.bundle import MODEL_LABELLED
from foe_service.bundle.folder import REPORT
from foe_service.core.errors import InputError
from foe_service.core.files import replacing
from foe_service.core.policy import Policy
from foe_service.evaluation.report.advice import advised
from foe_service.evaluation.report.breakdowns import Learning, learning_curve
from foe_service.evaluation.report.findings import Findings
from foe_service.evaluation.report.units import Unit, number, percent, signed
from foe_service.evaluation.runs import EvaluationRun
from foe_service.evaluation.scores import MIN_TO_ADVISE, WEIGHTED, Z
from foe_service.training.pipeline import Training

log = logging.getLogger(__name__)


def add_report(training: Training, run: EvaluationRun, folder: Path) -> None:
    """Add the report to a saved bundle. A failure only warns, since the bundle matters more."""
    bundle = training.bundle
    path = folder / REPORT
    log.info("Drawing %s", path)
    try:
        learning = learning_curve(training.crossfit, bundle.training["seed"])
        write_report(own := advised(run), path, learning, is_default=own is run)
    except Exception as error:
        log.warning("The bundle is saved, but its report could not be written: %r", error)


def check_report_path(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path}: is a folder; name a file, such as {path / REPORT}")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: {path.parent} is not a folder that can be written to")
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: the report would replace this file; name one ending in .html")


def write_report(
    run: EvaluationRun, path: Path, learning: Learning | None = None, is_default: bool = False
) -> None:
    """`is_default` says that a request gets the run's policy without asking for it."""
    page = render(Findings.of(run, learning), is_default)
    with replacing(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def render(findings: Findings, is_default: bool = False) -> str:
    evaluation = findings.evaluation
    best = evaluation.baseline_score
    unit = Unit(evaluation.metric, best.quality)
    claims = Unit("accuracy") if findings.task.answer == "number" else unit
    if evaluation.metric in WEIGHTED:
        claims = Unit(evaluation.metric.partition(" ")[2])
    return _template().render(
        vars(findings),
        best=best,
        single=evaluation.baseline_title,
        by_reference="agreement" in evaluation.metric or "reference" in evaluation.metric,
        unit=unit,
        is_weighted=evaluation.metric in WEIGHTED,
        claims=claims,
        plots=_plots(findings, unit, claims),
        ranks={name: rank for rank, name in enumerate(findings.asked, 1)},
        is_default=is_default or findings.policy == Policy.of(),
        model_labelled=evaluation.metric == MODEL_LABELLED,
    )


def _plots(findings: Findings, unit: Unit, claims: Unit) -> dict[str, Markup]:
    from foe_service.evaluation.report import plots  # matplotlib is slow to import

    curve = partial(plots.curve, findings, unit)
    drawn = {"wide": plots.svg(curve, plots.WIDE), "narrow": plots.svg(curve, plots.NARROW)}
    if findings.reliability and len(findings.reliability.bins) > 1:
        draw = partial(
            plots.calibration, findings.reliability, claims, findings.task.answer == "number"
        )
        drawn["calibration"] = plots.svg(draw, plots.SMALL)
    if len(findings.coverages) > 1:
        drawn["abstention"] = plots.svg(
            partial(plots.abstention, findings.coverages, claims), plots.SMALL
        )
    if findings.learning and findings.learning.quality:
        drawn["learning"] = plots.svg(partial(plots.learning, findings.learning, unit), plots.SMALL)
    return drawn


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("foe_service.evaluation.report"),
        autoescape=True,
        undefined=StrictUndefined,
    )
    environment.filters |= {
        "number": number,
        "percent": percent,
        "signed": signed,
    }
    environment.filters["count"] = "{:,}".format
    environment.globals |= {"Z": Z, "MIN_TO_ADVISE": MIN_TO_ADVISE}
    return environment.get_template("report.html")
