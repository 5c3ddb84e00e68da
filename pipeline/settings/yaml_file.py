"""Load YAML without the surprising conversions of YAML 1.1."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any

import yaml

from infra.errors import UserError

LARGEST_FILE_BYTES = 2**20
MOST_VALUES = 100_000
"""The limit on values once aliases are expanded. A few lines of aliases can expand to billions of values."""


class _Loader(yaml.SafeLoader):
    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """Keep 010 and 1:30 as text, which YAML 1.1 reads as 8 and 90. A numeric setting then parses 010 as 10."""
        return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9]\d*(_\d{3})*)", node.value) else node.value

    def construct_expanded(self, node: yaml.ScalarNode) -> str:
        """Expand environment variables, or `data: $SCRATCH/data` would create a folder named $SCRATCH."""
        try:
            return Template(node.value).substitute(os.environ)
        except (KeyError, ValueError):
            problem = f"`{node.value}` names an environment variable that is not set. For a dollar sign, write $$"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_expanded)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_expanded)  # a folder may be named like a date
# YAML 1.1 reads 1e-4 as a string, because it has no dot.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_]*\.?\d*[eE][-+]?\d+$"), "-+0123456789"
)


def _keys(node: yaml.Node) -> Iterator[tuple[tuple[str, ...], int]]:
    """Yield each key's path and line in file order. Repeated keys and oversized alias expansions are errors."""
    stack: list[tuple[yaml.Node, tuple[str, ...], int]] = [(node, (), 0)]
    for _ in range(MOST_VALUES):
        if not stack:
            return
        node, path, line = stack.pop()
        yield path, line
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, path, line) for item in reversed(node.value)]
        elif isinstance(node, yaml.MappingNode):
            own: dict[str, tuple] = {}
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in own:
                    problem = f"`{key.value}` is set twice" if isinstance(key.value, str) else "a key must be a name"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                own[key.value] = (value, (*path[-8:], *key.value.split(".")), key.start_mark.line + 1)
            stack += reversed(own.values())
        if len(stack) > MOST_VALUES:
            break
    raise yaml.MarkedYAMLError(problem=f"with its aliases written out it has over {MOST_VALUES:,} values")


def line_of(file: Path, name: str) -> int | None:
    """Return the line of a dotted setting. In a sweep's lists, the setting may be nested under other keys."""
    root = yaml.compose(file.read_bytes(), _Loader)
    parts = tuple(part for part in name.split(".") if not part.isdecimal())
    found = [(len(path), line) for path, line in (_keys(root) if root else ()) if path[-len(parts) :] == parts]
    return min(found)[1] or None if found else None


def read_yaml(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            if len(text := stream.read(LARGEST_FILE_BYTES + 1)) > LARGEST_FILE_BYTES:
                raise UserError(f"{file} is over 1 MiB, so it is no file of settings. Give a YAML recipe.")
        loader = _Loader(text)
        node = loader.get_single_node()
        content = node and list(_keys(node)) and loader.construct_document(node)
    except RecursionError:
        raise UserError(f"{file} is nested too deeply to be a file of settings.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = (
            "a second document begins. Remove the `---`"
            if "single document" in (error.context or "")
            else error.problem
        )
        pasted = error.problem_mark and "\xa0" in (error.problem_mark.buffer or "")
        hint = " The file has no-break spaces, as pasted text often does. Replace them with spaces." if pasted else ""
        raise UserError(f"{file}{line}: {problem}.{hint}") from None
    except (ValueError, KeyError) as error:
        raise UserError(f"{file} has a value that is not what its tag says ({error}). Remove the tag.") from None
    except yaml.YAMLError:
        raise UserError(f"{file} is not a YAML file in UTF-8. Save it as UTF-8 text.") from None
    except OSError as error:
        raise UserError(f"Could not read {file}: {error.strerror}.") from None
    return {} if content is None else content
