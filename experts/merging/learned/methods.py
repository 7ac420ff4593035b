"""From a recipe's settings to each method that learns from examples."""

import logging
from copy import deepcopy
from dataclasses import replace

import torch

from experts.core.errors import SetupError
from experts.local.loading import HAS_ROUTERS
from experts.local.wemoe import add_routers, mlp_parameters, save_routers
from experts.merging.job import Job
from experts.merging.learned import rules, soup
from experts.merging.learned.data import Study
from experts.merging.learned.tuning import Kept, Tuning, tune
from experts.merging.sources import Rule
from experts.merging.writing import write_model

log = logging.getLogger(__name__)


def greedy_soup(job: Job) -> Rule:
    study, models = Study.of(job), job.lineup.models

    def score(members: list[int]) -> float:
        found = study.score(rules.average_of(members), study.fitting)
        log.info("%.4f  %s", found, " + ".join(models[k].name for k in members))
        return found

    members = soup.greedy_soup(len(models), score)
    job.note["soup"] = [models[k].name for k in members]
    log.info("Kept %s", " + ".join(job.note["soup"]))
    return rules.average_of(members)


def fisher(job: Job) -> Rule:
    information = Study.of(job).fisher_information(job.value("empirical"))
    return rules.fisher(information, job.value("normalize"))


def regmean(job: Job) -> Rule:
    return rules.regmean(Study.of(job), job.value("off_diagonal"))


def mats(job: Job) -> Rule:
    return rules.mats(Study.of(job), job.value("iterations"), job.value("lambda"))


def adamerging(job: Job) -> Rule:
    study, tuning = _tuning(job)
    rule, kept = rules.adamerging(study, job.value("lambda"), job.value("layer_wise"), tuning)
    _report(job, kept)
    return rule


def wemoe(job: Job) -> None:
    lineup, lead = job.lineup, job.lineup.lead
    if not lead.labels:  # a router reads the whole input, so it would see what is yet to be written
        raise SetupError(f"wemoe is for classifiers, and {lead.source} is none")
    if not (parameters := mlp_parameters(lead.skeleton)):
        raise SetupError(f"{lead.source} has no transformer MLPs to route; try `adamerging`")
    names = {parameter: lineup.parameter_names[parameter] for parameter in parameters}
    vectors = {parameter: rules.task_vectors(lineup, name) for parameter, name in names.items()}
    study, tuning = _tuning(job)
    model = study.load(start := rules.task_arithmetic(job.value("lambda")))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(study.seed)
        routers = add_routers(model, vectors)
    _report(job, tune(model, list(routers.parameters()), tuning))
    stored = {parameter: vectors[parameter].to(lineup.dtype(n)) for parameter, n in names.items()}
    save_routers(job.folder, routers, stored)
    setattr(config := deepcopy(lead.config), HAS_ROUTERS, True)
    marked = replace(lineup, models=[replace(lead, config=config), *lineup.models[1:]])
    write_model(marked, start, job.folder)


def _tuning(job: Job) -> tuple[Study, Tuning]:
    study = Study.of(job, job.value("held_out")).labelled()
    steps, rate = job.value("steps"), job.value("learning_rate")
    return study, Tuning(study.fitting, study.held_out, steps, rate, study.seed)


def _report(job: Job, kept: Kept) -> None:
    job.note["kept"] = kept._asdict()
    if kept.step:
        log.info("Kept step %d: it scores %.4f on held-out rows, and the start %.4f", *kept)
    else:
        log.warning("Tuning only lowered the held-out score of %.4f, so it was undone", kept.score)
