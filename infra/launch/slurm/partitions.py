"""Works out a job's sbatch options, and refuses a request that no node can meet, which would stay pending for ever."""

import os
import re
from collections import Counter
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
    "mem": ("SBATCH_MEM_PER_NODE",),
    "mem-per-cpu": ("SBATCH_MEM_PER_CPU",),
    "mem-per-gpu": ("SBATCH_MEM_PER_GPU",),
}
_MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}
_GPU_OPTIONS = ("gpu", "gres")
_USABLE_MEMORY = 0.9  # a node may keep some for itself


class _Node(NamedTuple):
    partition: str
    name: str
    cpus: int
    megabytes: int
    gpus_by_type: Counter[str]
    features: set[str]
    time_limit: int | None

    def gpus(self, gpu_type: str) -> int:
        """Count the GPUs of this type, or all of them if the type is empty."""
        return self.gpus_by_type[gpu_type] if gpu_type else self.gpus_by_type.total()

    def meets(self, constraint: str) -> bool:
        """Check features that are joined by & or |. Any other form passes here, and is left to Slurm."""
        if not re.fullmatch(r"[\w.&-]+|[\w.|-]+", constraint):
            return True
        return any(set(choice.split("&")) <= self.features for choice in constraint.split("|"))


@dataclass(frozen=True)
class Request:
    nodes: int
    ranks_per_node: int
    cpus_per_rank: int
    has_gpus: bool
    gpu_type: str
    megabytes_per_rank: int | None
    options: dict[str, str | bool]

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def sbatch_options(self, nodes: int, ranks_per_node: int, *, uses_gpu: bool = True) -> dict[str, str | bool]:
        """Ask for one task on each node, which starts that node's ranks."""
        shape = {"nodes": nodes, "ntasks-per-node": 1, "cpus-per-task": ranks_per_node * self.cpus_per_rank}
        if self.megabytes_per_rank:
            shape["mem"] = ranks_per_node * self.megabytes_per_rank
        options = {name: str(value) for name, value in shape.items()} | self.options
        if not uses_gpu:  # A job that asks for no GPU may not ask for memory by the GPU either.
            if memory := options.get("mem-per-gpu"):
                options["mem"] = memory
            return {
                name: value
                for name, value in options.items()
                if not name.startswith(_GPU_OPTIONS) and not name.endswith("-per-gpu")
            }
        if self.has_gpus:
            options["gpus-per-node"] = f"{self.gpu_type}:{ranks_per_node}".removeprefix(":")
        return options


def resolve(placement: Placement) -> Request:
    options = _options(placement)
    partition, nodes = _nodes_of(str(options.get("partition", "")))
    # If no node meets the constraint, sbatch says so.
    nodes = [node for node in nodes if node.meets(str(options.get("constraint", "")))] or nodes
    gpu_type = _gpu_type(str(options.get("gpus-per-node", "")), partition, nodes)
    gpus, wanted = max(node.gpus(gpu_type) for node in nodes), placement.nodes or 1
    ranks = placement.ranks_per_node or gpus or 1
    if 0 < gpus < ranks:
        raise UserError(f"--ranks-per-node is {ranks}, but no node of partition {partition} has over {gpus} GPUs.")
    largest = [node for node in nodes if node.gpus(gpu_type) == gpus]
    cpus = placement.cpus_for_a_rank(min(node.cpus // (node.gpus("") or ranks) for node in largest))
    fitting = {
        node.name: node for node in nodes if node.cpus >= ranks * cpus and node.gpus(gpu_type) >= min(ranks, gpus)
    }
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
    is_memory_set = options.keys() & {*_MEMORY_OPTIONS, "exclusive"} or _has_default_memory(partition)
    share = min(node.megabytes / (node.gpus("") if gpus else node.cpus / cpus) for node in fitting.values())
    megabytes = None if is_memory_set else int(_USABLE_MEMORY * share)
    return Request(wanted, ranks, cpus, bool(gpus), gpu_type, megabytes, options)


def _options(placement: Placement) -> dict[str, str | bool]:
    given = placement.sbatch_options
    if given.keys() & {"cluster", "clusters"} or re.search("^all$|,", os.environ.get("SLURM_CLUSTERS", "")):
        raise UserError("Jobs can be followed on one cluster only. Name it in SLURM_CLUSTERS, and nowhere else.")
    overruled = _MEMORY_OPTIONS if given.keys() & _MEMORY_OPTIONS else ()  # they exclude each other
    inherited = {
        option: os.environ[variable]
        for option, variables in _FROM_ENVIRONMENT.items()
        for variable in variables
        if os.environ.get(variable) and option not in overruled
    }
    return inherited | given


def _gpu_type(asked: str, partition: str, nodes: list[_Node]) -> str:
    """Return the type in TYPE, TYPE:COUNT or COUNT. A type may be all digits, like 4090, so the nodes' types decide."""
    known = sorted({name for node in nodes for name in node.gpus_by_type if name})
    name, has_count, _ = asked.partition(":")
    if name in known:
        return name
    if not name or (name.isdecimal() and not has_count and int(name) <= max(node.gpus("") for node in nodes)):
        return ""
    raise UserError(
        f"`gpus-per-node` is {asked}, but no node of partition {partition} has such GPUs. "
        f"Its types are: {', '.join(known) or 'none'}."
    )


def _has_default_memory(partition: str) -> bool:
    """Without a default, a job that asks for no memory takes all of a node's, so no other job can share the node."""
    shown = [ask("scontrol", "show", "partition", name) for name in partition.split(",")]
    default = re.compile(r"DefMemPer(?:CPU|GPU|Node) *= *[1-9]")
    return all(map(default.search, shown)) or bool(default.search(ask("scontrol", "show", "config")))


def _nodes_of(partition: str) -> tuple[str, list[_Node]]:
    nodes, default = [], ""
    for line in ask("sinfo", "--all", "--noheader", "--Node", "--format=%P|%N|%c|%m|%G|%f|%l").splitlines():
        name, node, cpus, megabytes, resources, features, limit = line.split("|")
        default = name[:-1] if name.endswith("*") else default
        gpus: Counter[str] = Counter()
        for gpu_type, count in re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)", resources):
            gpus[gpu_type] += int(count)
        has = (int(cpus), int(megabytes), gpus, set(features.split(",")))
        nodes.append(_Node(name.removesuffix("*"), node, *has, seconds(limit)))
    known, wanted = sorted({node.partition for node in nodes}), (partition or default).split(",")
    if unknown := set(wanted) - set(known):
        problem = f"There is no partition `{min(unknown)}`" if partition else "This cluster has no default partition"
        raise UserError(f"{problem}. Set `slurm.partition` in the site file to one of {', '.join(known)}.")
    return ",".join(wanted), [node for node in nodes if node.partition in wanted]
