"""`foe init`: a commented config to start from."""

from pathlib import Path

from foe_service.core.errors import InputError

TEMPLATES = Path(__file__).with_name("templates")


def write_config(task: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write((TEMPLATES / f"{task}.yaml").read_bytes())
    except FileExistsError:
        raise InputError(f"{path}: exists already; name a new file with -c") from None
