"""Makes one submission through submitit, which is imported only here.

It is a program of its own, because sbatch must not inherit the variables of a job that submits another, and a
job's other threads still need them, which rules out submitit's `clean_env`.
"""

import json
import shlex
import sys
from pathlib import Path

from infra.launch.slurm.batch import supervise


def submit(file: str, code: str, tasks: int, options: dict[str, str | bool]) -> list[str]:
    import submitit

    # Without exec, TERM would end the shell and the job. Without -P, a checkout here would hide the frozen code.
    python = f"exec {shlex.quote(sys.executable)} -P"
    executor = submitit.SlurmExecutor(Path(file).parent, python=python)
    executor.update_parameters(
        use_srun=False,
        stderr_to_stdout=True,
        wckey=None,
        setup=[f'export PYTHONPATH={shlex.quote(code)}"${{PYTHONPATH:+:$PYTHONPATH}}"'],
        # The job watches its own time limit: Slurm's warning can come a minute early, which may be a whole short job.
        # At 0 there is no warning, but a cluster may send this signal in place of TERM when a grace time starts.
        additional_parameters={"signal": "B:USR2@0", "requeue": True}
        | {name.replace("-", "_"): value for name, value in options.items()},
    )
    try:
        return [job.job_id for job in executor.map_array(supervise, [Path(file)] * tasks)]
    except submitit.core.utils.FailedJobError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    print(json.dumps(submit(**json.load(sys.stdin))))
