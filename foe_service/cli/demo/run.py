"""The demo's steps, which are those of any project: collect, train, serve."""

import json
import logging
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from foe_service.api.functions import collect, train
from foe_service.cli.demo.specialists import digits
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.core.files import write_json_lines
from foe_service.data.sources import Source
from foe_service.rest.app import serve
from foe_service.rest.asgi.middleware import Access
from foe_service.rest.asgi.server import listen, url_of
from foe_service.rest.examples import read_examples
from foe_service.rest.gateway import Gateway
from foe_service.rest.options import GatewayOptions

log = logging.getLogger(__name__)

BUDGET = 2
UNSEEN = 12  # digits kept from training, to try on the page


def run(folder: Path | None, address: tuple[str, int] | None, access: Access) -> None:
    if folder and any(folder.glob("*")):
        raise InputError(f"{folder}: is not empty; name a new folder for the demo's files")
    with ExitStack() as stack:
        listener = address and stack.enter_context(listen(*address))
        folder = folder or Path(stack.enter_context(TemporaryDirectory(prefix="foe-demo-")))
        unseen = lay_out(folder)
        config, records, bundle = folder / "foe.yaml", folder / "records.jsonl", folder / "bundle"
        log.info("Asking five specialists about each digit")
        collect(folder / "examples.jsonl", records, config)
        print(f"\n{train(records, bundle, config).cross_validate().table()}\n", flush=True)
        if listener:
            body = json.dumps({"input": unseen, "budget": BUDGET}, separators=(",", ":"))
            header = "-H 'Content-Type: application/json'"
            print(f"curl {url_of(listener)}/v1/predict {header} -d '{body}'\n", flush=True)
            gateway = Gateway.open(GatewayOptions(bundle=bundle, config=config))
            examples = read_examples(Source.of(folder / "unseen.jsonl"), load_config(config))
            gateway.served(None).examples = examples
            serve(gateway, listener, access)


def lay_out(folder: Path) -> list[int]:
    """Write the project's files. Returns an image that nothing is trained on."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("foe.yaml", "specialists.py"):
        shutil.copyfile(Path(__file__).with_name(name), folder / name)
    _, images, _, labels = digits()
    rows = [
        {"id": str(i), "input": image.astype(int).tolist(), "target": str(label)}
        for i, (image, label) in enumerate(zip(images, labels, strict=True))
    ]
    write_json_lines(folder / "unseen.jsonl", rows[:UNSEEN])
    write_json_lines(folder / "examples.jsonl", rows[UNSEEN:])
    return rows[0]["input"]
