"""What each `foe` command does. Data goes to stdout; progress and messages go to stderr.

Each imports only what it needs, so that a merge does not wait for the planner's libraries.
"""

import asyncio
import json
import logging
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import foe_service as api
from foe_service.core.errors import InputError
from foe_service.store.address import Address, is_store

log = logging.getLogger(__name__)

DEFAULT_CONFIG = Path("foe.yaml")
TEMPLATES = Path(__file__).with_name("templates")


def run_init(args: Namespace) -> None:
    path = _config(args)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write((TEMPLATES / f"{args.task}.yaml").read_bytes())
    except FileExistsError:
        raise InputError(f"{path}: exists already; name a new file with -c") from None
    log.info("Wrote %s. Name your experts in it, and try them with `foe check`", path)


def run_check(args: Namespace) -> int:
    from foe_service.cli.check import check, first_example, sample
    from foe_service.config.loader import JUDGE, load_config
    from foe_service.data.sources import Source

    config = load_config(_config(args))
    row = sample(args.input, config)
    if args.examples:
        row = first_example(Source.of(_rows(args.examples, args), _columns(args)), config)
    width, stdout = max(map(len, [*config.calls, JUDGE])), sys.stdout

    async def print_all() -> bool:
        failed = False
        async for found in check(config, row):
            print(f"{found.name:{width}}  {found.state:7}  {found.detail}", file=stdout, flush=True)
            failed |= found.state == "failed"
        return failed

    with redirect_stdout(sys.stderr):  # an expert's own prints are not findings
        return int(asyncio.run(print_all()))


def run_collect(args: Namespace) -> int:
    try:
        tally = api.collect(
            _rows(args.examples, args),
            args.output,
            _config(args),
            columns=_columns(args),
            max_spend=args.max_spend,
            refresh=args.refresh,
            retry_nulls=args.retry_nulls,
            logged_as=args.logged_as,
            logged_models=args.logged_model,
            whole_chat=args.whole_chat,
            reference=args.reference,
        )
    except KeyboardInterrupt:
        log.warning("Interrupted. The answers so far are kept; the same command goes on from there")
        raise
    log.info(
        "Collected %d answers for %.6g into %s", tally.answers.total(), tally.spent, args.output
    )
    for name, count in tally.failures.items():
        log.warning(
            "%s gave nothing usable for %d of %d calls; `--retry-nulls` asks again where that is "
            "stored as null, and `--refresh %s` everywhere",
            *(name, count, count + tally.answers[name], name),
        )
    for name, count in tally.outages.items():
        log.warning("%s failed on %d calls, which are left for the next run", name, count)
    for name, cause in tally.stopped.items():
        log.warning("%s was asked no more in this run: %s", name, cause)
    if tally.missing:
        cause = "--max-spend was reached" if tally.capped else "experts failed"
        log.warning("%d answers are missing because %s; run again for them", tally.missing, cause)
    return int(tally.missing > 0 and (bool(tally.stopped) or not tally.capped))


def run_label(args: Namespace) -> None:
    from foe_service.bundle.dataset import read_collected
    from foe_service.config.loader import load_config
    from foe_service.core.files import private
    from foe_service.data.labels import check_sheet, with_labels, write_sheet
    from foe_service.data.sources import Source
    from foe_service.training.picking import pick

    check_sheet(args.output)
    config = load_config(_config(args))
    source = Source.of(_rows(args.records, args), _columns(args))
    if args.review:
        from foe_service.cli.review import write_queue

        count = write_queue(source, config, args.n, args.output)
        message = "Wrote %d rows to %s. Under `right`, put 1, 2, both or neither. Then pass it "
        log.info(f"{message}to `foe review` with --labels", count, args.output)
        return
    records = with_labels(read_collected(source, config), map(Source.of, args.labels), config)
    picked = pick(config, records, args.n, args.seed)
    with private(args.output, source.store is not None):
        write_sheet(args.output, picked)
    log.info(
        "Wrote %d rows to %s. Fill in `target`, and pass the file to `foe train` with --labels",
        *(len(picked), args.output),
    )


def run_train(args: Namespace) -> None:
    choices = {
        key: getattr(args, key) for key in ("fuser", "planner", "seed", "reference", "labels")
    }
    choices["examples"] = args.examples and _rows(args.examples, args)
    model = api.train(
        _rows(args.records, args), args.output, _config(args), columns=_columns(args), **choices
    )
    log.info("Wrote %s. By cross-validation:\n", args.output)
    print(model.cross_validate().table(), flush=True)


def run_eval(args: Namespace) -> int:
    policy = _policy(args)
    model = api.load(args.bundle, _optional_config(args), reference=args.reference)
    evaluation = model.evaluate(
        _rows(args.records, args), columns=_columns(args), report=args.report, **policy
    )
    print(json.dumps(evaluation.to_json()) if args.json else evaluation.table(), flush=True)
    if shortfall := args.fail_below is not None and evaluation.shortfall(args.fail_below):
        log.error("%s", shortfall)
    return int(bool(shortfall))


def run_predict(args: Namespace) -> None:
    from foe_service.core.files import json_line

    policy, model = _policy(args), api.load(args.bundle, _optional_config(args))
    stdout = sys.stdout.buffer
    with redirect_stdout(sys.stderr):  # an expert's own prints are not predictions
        for prediction in model.predict_records(
            _rows(args.file, args), columns=_columns(args), steer=not args.no_steer, **policy
        ):
            stdout.write(json_line(prediction.to_json()))
    stdout.flush()


def run_serve(args: Namespace) -> int:
    from foe_service.cli.serving import serve
    from foe_service.data.sources import Source

    args.config = _optional_config(args)
    return serve(args, args.examples and Source.of(_rows(args.examples, args), _columns(args)))


def run_refresh(args: Namespace) -> None:
    from foe_service.config.loader import load_config
    from foe_service.core.policy import Policy
    from foe_service.data.sources import Source
    from foe_service.monitoring.refresh import Refresh

    config = load_config(_config(args)).with_reference(args.reference)
    records = args.records and Source.of(_rows(args.records, args), _columns(args))
    store, policy = Source.of_store(Address.of(args.store), args.route), Policy.of(**_policy(args))
    labels, named = list(map(Source.of, args.labels)), None if policy == Policy.of() else policy
    examples = args.examples and Source.of(_rows(args.examples, args), _columns(args))
    outcome = Refresh(args.bundle, config, store, records, labels, named, args.seed, examples).run()
    print(json.dumps(outcome.to_json()) if args.json else outcome.text())


def run_review(args: Namespace) -> None:
    from foe_service.cli.review import in_words, review
    from foe_service.config.loader import load_config
    from foe_service.data.sources import Source

    config = load_config(_config(args)).with_reference(args.reference)
    store = Source.of_store(Address.of(args.store), args.route)
    verdict = review(args.bundle, config, store, list(map(Source.of, args.labels)))
    print(json.dumps(verdict) if args.json else in_words(verdict))


def run_rollback(args: Namespace) -> None:
    from foe_service.bundle.folder import roll_back

    message = "Put %.12s back in %s. Another rollback would undo this one"
    log.info(message, roll_back(args.bundle).checksum, args.bundle)


def run_spend(args: Namespace) -> None:
    from foe_service.cli.accounts import read_spend, release, spend_table

    if args.release:
        release(Address.of(args.store))
    spend = read_spend(Address.of(args.store), args.month, args.route)
    print(json.dumps(spend.to_json()) if args.json else spend_table(spend))


def run_export(args: Namespace) -> None:
    from foe_service.cli.accounts import export

    export(Address.of(args.store), args.route, args.output, args.audited)


def run_worker(args: Namespace) -> None:
    from foe_service.config.loader import load_config
    from foe_service.rest import worker
    from foe_service.rest.asgi.server import access_for, listen

    limits = args.max_body_mb, args.max_requests
    config = load_config(_config(args))
    access = access_for(args.host, "FOE_WORKER_KEY", args.no_auth, *limits)
    with listen(args.host, args.port) as listener:
        worker.run_worker(config, args.expert, listener, access)


def run_merge(args: Namespace) -> None:
    from foe_service.data.sources import Source
    from foe_service.merge.run import merge_recipe

    def source(path: Path) -> Source:
        return Source.of(_rows(path, args), _columns(args))

    merge_recipe(args.recipe, args.output, args.examples, source)
    log.info("Wrote %s", args.output)


def run_compare(args: Namespace) -> None:
    from foe_service.bundle.dataset import read_collected
    from foe_service.bundle.folder import load_bundle
    from foe_service.config.loader import load_config
    from foe_service.data.sources import Source
    from foe_service.evaluation.comparison import compare

    config = load_config(_config(args))
    bundles = {str(folder): load_bundle(folder) for folder in args.bundles}
    records = read_collected(Source.of(_rows(args.records, args), _columns(args)), config)
    comparison = asyncio.run(compare(config, records, bundles, args.budget))
    print(json.dumps(comparison.to_json()) if args.json else comparison.table())


def run_demo(args: Namespace) -> None:
    from foe_service.cli.demo.run import run
    from foe_service.rest.asgi.server import access_for

    access = access_for(args.host, "FOE_API_KEY", args.no_auth)
    run(args.output, None if args.no_serve else (args.host, args.port), access)


def _config(args: Namespace) -> Path:
    """With --route, a gateway file stands for that route's own config."""
    path = args.config or DEFAULT_CONFIG
    if route := getattr(args, "route", None):
        from foe_service.config.gateway_file import config_of_route

        return config_of_route(path, route)
    return path


def _optional_config(args: Namespace) -> Path | None:
    """Without a config, the bundle's own prices hold and no expert is live."""
    return _config(args) if args.config or DEFAULT_CONFIG.exists() else None


def _rows(path: Path | str, args: Namespace) -> "api.TableFile | api.Traffic":
    if getattr(args, "route", None) and is_store(path):
        return api.Traffic(path, args.route)
    header = [name.strip() for name in args.header.split(",")] if args.header else ()
    return api.TableFile(path, header, args.quoting)


def _columns(args: Namespace) -> dict[str, str | list[str]]:
    given = ((key, name) for key, name in vars(args).items() if name is not None)
    return {key.removesuffix("_column"): name for key, name in given if key.endswith("_column")}


def _policy(args: Namespace) -> dict[str, Any]:
    from foe_service.core.policy import Policy

    given = {key: value for key, value in vars(args).items() if key in Policy.model_fields}
    return Policy.of(**given).model_dump()
