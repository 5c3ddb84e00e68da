"""The entry point: picks the verb, and turns failures into a sentence and an exit status."""

import inspect
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from dit.errors import WeightsError
from infra.errors import Fault, UserError
from infra.telemetry.terminal import say
from pipeline.cli.commands import COMMANDS
from pipeline.cli.flags import parse
from pipeline.settings.site import load_site

USER_ERROR, FAULT, INTERRUPTED = 2, 1, 130


def main(arguments: Sequence[str] | None = None) -> int:
    verb, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if verb in ("-h", "--help", "--version"):
        print(f"dit-suite {version('dit-suite')}" if verb == "--version" else _overview())
        return 0
    # Huge pages spare a CPU the page faults of large activations. PyTorch reads this once, so before its import.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        if verb not in COMMANDS:
            raise UserError(f"There is no command `{verb}`. Use one of {', '.join(COMMANDS)}.")
        parse(COMMANDS[verb], f"dit {verb}", rest).run(load_site())
    except (UserError, WeightsError) as error:
        return _fail(str(error), USER_ERROR)
    except (PermissionError, NotADirectoryError) as error:
        return _fail(f"{error.filename}: {error.strerror}. Choose another path.", USER_ERROR)
    except (Fault, OSError) as error:
        return _fail(str(error), FAULT)
    except KeyboardInterrupt:
        return _fail("Interrupted. The same command goes on from what was saved.", INTERRUPTED)
    return 0


def _fail(message: str, status: int) -> int:
    say(f"error: {message}")
    return status


def _overview() -> str:
    verbs = (f"  {verb:<8}{str(inspect.getdoc(command)).splitlines()[0]}" for verb, command in COMMANDS.items())
    return "\n".join(
        ["usage: dit COMMAND [options]", "", *verbs, "", "`dit COMMAND --help` lists a command's options."]
    )
