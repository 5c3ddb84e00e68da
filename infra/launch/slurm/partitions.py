"""What to ask Slurm for. It would leave a request that no node can meet pending for ever, so that is refused here."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from infra.errors import UserError
from infra.launch.placement import Placement
from infra.launch.slurm.queue import ask, seconds

_DEFAULT_MINUTES = 24 * 60
_FROM_ENVIRONMENT = {
    "partition": ("SLURM_JOB_PARTITION", "SBATCH_PARTITION"),
    "account": ("SLURM_JOB_ACCOUNT", "SBATCH_ACCOUNT"),
    "qos": ("SLURM_JOB_QOS", "SBATCH_QOS"),
    "constraint": ("SBATCH_CONSTRAINT",),
    "reservation": ("SLURM_JOB_RESERVATION", "SBATCH_RESERVATION"),
    "time": ("SBATCH_TIMELIMIT",),
}


class _Node(NamedTuple):
    partition: str
    name: str
    cpus: int
    gpus: int
    time_limit: int | None


@dataclass(frozen=True)
class Request:
    nodes: int
    ranks_per_node: int
    cpus_per_rank: int
    has_gpus: bool
    options: dict[str, str | bool]

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def sbatch_options(self, nodes: int, ranks_per_node: int) -> dict[str, str | bool]:
        """One task on each node, which starts that node's ranks."""
        shape = {"nodes": nodes, "ntasks-per-node": 1, "cpus-per-task": ranks_per_node * self.cpus_per_rank}
        options = {name: str(value) for name, value in shape.items()} | self.options
        if self.has_gpus:  # a type of GPU, as in `gpus-per-node: h100`, gets its count here
            kind = re.sub(r":?\b\d+$", "", str(options.get("gpus-per-node", "")))
            options["gpus-per-node"] = f"{kind}:{ranks_per_node}".removeprefix(":")
        return options


def resolve(placement: Placement) -> Request:
    inherited = {
        option: os.environ[variable]
        for option, variables in _FROM_ENVIRONMENT.items()
        for variable in variables
        if os.environ.get(variable)
    }
    options = inherited | placement.sbatch_options
    partition, nodes = _nodes_of(str(options.get("partition", "")))
    gpus, wanted = max(node.gpus for node in nodes), placement.nodes or 1
    ranks = placement.ranks_per_node or gpus or 1
    if 0 < gpus < ranks:
        raise UserError(f"--ranks-per-node is {ranks}, but no node of partition {partition} has over {gpus} GPUs.")
    fair_share = min(node.cpus // (gpus or ranks) for node in nodes if node.gpus == gpus)
    cpus = placement.cpus_for_a_rank(fair_share)
    fitting = {node.name for node in nodes if node.cpus >= ranks * cpus and (not gpus or node.gpus >= ranks)}
    if len(fitting) < wanted:
        raise UserError(
            f"The job needs {wanted} nodes with {ranks * cpus} CPUs{f' and {ranks} GPUs' * bool(gpus)} each, but "
            f"partition {partition} has {len(fitting)}. Lower --nodes, --ranks-per-node or `cpus_per_rank`."
        )
    longest = max((node.time_limit or float("inf")) for node in nodes)
    limit = options.setdefault("time", str(int(min(_DEFAULT_MINUTES, longest / 60))))
    if (seconds(str(limit)) or 0) > longest:
        raise UserError(
            f"The time limit is {limit}, but partition {partition} allows {longest / 60:,.0f} minutes. "
            "Lower `slurm.time_limit` in the site file; a job that needs longer is requeued."
        )
    return Request(wanted, ranks, cpus, bool(gpus), options)


def _nodes_of(partition: str) -> tuple[str, list[_Node]]:
    nodes, default = [], ""
    for line in ask("sinfo", "--all", "--noheader", "--Node", "--format=%P|%N|%c|%G|%l").splitlines():
        name, node, cpus, resources, limit = line.split("|")
        default = name[:-1] if name.endswith("*") else default
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)", resources)))
        nodes.append(_Node(name.removesuffix("*"), node, int(cpus), gpus, seconds(limit)))
    known, wanted = sorted({node.partition for node in nodes}), (partition or default).split(",")
    if unknown := set(wanted) - set(known):
        problem = f"There is no partition `{min(unknown)}`" if partition else "This cluster has no default partition"
        raise UserError(f"{problem}. Set `slurm.partition` in the site file to one of {', '.join(known)}.")
    return ",".join(wanted), [node for node in nodes if node.partition in wanted]
