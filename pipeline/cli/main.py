"""The entry point: picks the verb, and turns failures into a sentence and an exit status."""

import inspect
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from infra.errors import Stopped, UserError, exit_status, explain, is_expected
from infra.launch import stop
from infra.launch.slurm.script import resume_if_requeued
from infra.telemetry.terminal import say
from pipeline.cli.base import Command
from pipeline.cli.flags import parse
from pipeline.cli.results import Report, Status
from pipeline.cli.scoring import Fid, GenPPL, Nll
from pipeline.cli.stages import Encode, Sample, Tokenize, Train
from pipeline.cli.studies import Run, Sweep
from pipeline.cli.tools import Doctor, Export, Fetch
from pipeline.identity.content import begin_command
from pipeline.settings.site import load_site

COMMANDS: dict[str, type[Command]] = {
    command.__name__.lower(): command
    for command in (
        Run,
        Encode,
        Tokenize,
        Train,
        Sample,
        Fid,
        GenPPL,
        Nll,
        Sweep,
        Status,
        Report,
        Export,
        Fetch,
        Doctor,
    )
}
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    verb, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if verb in ("-h", "--help", "--version"):
        print(f"dit-suite {version('dit-suite')}" if verb == "--version" else _overview())
        return 0
    # Huge pages spare a CPU the page faults of large activations. PyTorch reads this once, so before its import.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # as stderr does, for ASCII locales
    resume_if_requeued(sys.argv[1:])
    begin_command()
    with stop.listening():
        try:
            if verb not in COMMANDS:
                raise UserError(f"There is no command `{verb}`. Use one of {', '.join(COMMANDS)}.")
            parse(COMMANDS[verb], f"dit {verb}", rest).run(load_site())
        except (KeyboardInterrupt, Stopped) as error:
            say(str(error) or "Interrupted. The same command goes on from what was saved.")
            return INTERRUPTED if stop.was_interrupted() else exit_status(error)
        except Exception as error:
            if not is_expected(error):
                raise
            say(f"error: {explain(error)}")
            return exit_status(error)
    return 0


def _overview() -> str:
    verbs = (f"  {verb:<10}{str(inspect.getdoc(command)).splitlines()[0]}" for verb, command in COMMANDS.items())
    return "\n".join(
        ["usage: dit COMMAND [options]", "", *verbs, "", "`dit COMMAND --help` lists a command's options."]
    )
