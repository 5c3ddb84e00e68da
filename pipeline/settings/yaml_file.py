"""YAML that means what it looks like."""

import os
import re
from pathlib import Path
from string import Template
from typing import Any

import yaml

from infra.errors import UserError


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in names[:position]:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """YAML 1.1 reads 010 as 8 and 1:30 as 90."""
        return int(node.value.replace("_", "")) if re.fullmatch(r"[-+]?[\d_]+", node.value) else node.value

    def construct_expanded(self, node: yaml.ScalarNode) -> str:
        """Or `data: $SCRATCH/data` would fill a folder that is called $SCRATCH."""
        try:
            return Template(node.value).substitute(os.environ)
        except (KeyError, ValueError):
            problem = f"`{node.value}` names an environment variable that is not set. For a dollar sign, write $$"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_expanded)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
# YAML 1.1 takes 1e-4 for text, because it has no dot.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_]*\.?\d*[eE][-+]?\d+$"), "-+0123456789"
)


def read_yaml(file: Path) -> Any:
    try:
        content = yaml.load(file.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = error.problem_mark and "\xa0" in (error.problem_mark.buffer or "")
        hint = " The file has no-break spaces, as pasted text often does. Replace them with spaces." if pasted else ""
        raise UserError(f"{file}{line}: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{file} is not a YAML file in UTF-8. Save it as UTF-8 text.") from None
    except OSError as error:
        raise UserError(f"Could not read {file}: {error.strerror}.") from None
    if isinstance(content, dict):  # a section whose lines are all commented out is empty, not null
        return {name: value for name, value in content.items() if value is not None}
    return {} if content is None else content
