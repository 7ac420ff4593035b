"""The `foe` command: running it, and each error's message and exit status."""

import os
import sys
from collections.abc import Sequence

from foe_service.cli.arguments import make_parser
from foe_service.core.errors import ExpertDiedError, InputError, StoreError

NO_TORCH = (
    "this needs torch and transformers, which the image `gateway` lacks; use the image `full` to "
    "train, for an `encoder`, and for a model that has no `worker`"
)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    from foe_service.cli import commands
    from foe_service.core.logs import log_to_stderr

    log_to_stderr(as_json=getattr(args, "log_format", None) == "json")
    try:
        return getattr(commands, f"run_{args.command}")(args) or 0
    except (InputError, StoreError) as error:
        print(f"foe: {error}", file=sys.stderr)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers"):
            raise
        print(f"foe: {NO_TORCH}", file=sys.stderr)
    except ExpertDiedError as error:
        print(f"foe: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(f"foe: {error.filename or 'cannot write'}: {error.strerror}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2
