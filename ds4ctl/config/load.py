"""Reading config.toml into checked settings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds4ctl.config.schema import NAMED_SECTIONS, SECTIONS, suggestion
from ds4ctl.config.settings import Config, NodeSettings
from ds4ctl.config.toml_file import Key, decode, format_key, key_lines, parse_toml, read_file
from ds4ctl.config.value_types import absolute_path
from ds4ctl.errors import BadInput, BadValue

_MOST_PROBLEMS = 10


@dataclass(frozen=True)
class Problem:
    key: Key
    what: str
    # An unknown key or section has no fix yet. Finding a suggestion is slow, so it waits until it is shown.
    fix: str | None = None
    is_section: bool = False

    @property
    def message(self) -> str:
        return f"{format_key(self.key)[:120]}{self.what}."

    @property
    def hint(self) -> str:
        return suggestion(self.key, is_section=self.is_section) if self.fix is None else self.fix


def load_config(path: Path) -> Config:
    return parse_config(read_file(path), path)


def load_nodes(path: Path) -> tuple[Mapping[str, NodeSettings], bool]:
    """The other nodes, and whether there is one here too. A laptop's config may have only [nodes]."""
    data = read_file(path)
    text = decode(data, path).text
    if (raw := parse_toml(text, path)).keys() != {"nodes"}:
        return parse_config(data, path).nodes, True
    values, problems = check_settings(raw, path)
    if problems := [problem for problem in problems if problem.key[0] == "nodes"]:
        raise _rejection(problems, text, path)
    return {key[1]: NodeSettings(**fields) for key, fields in values.items()}, False


def parse_config(data: bytes, path: Path) -> Config:
    """`path` names the file in errors, and relative paths start from its folder."""
    text = decode(data, path).text
    values, problems = check_settings(parse_toml(text, path), path)
    if problems:
        raise _rejection(problems, text, path)
    sections: dict[str, Any] = {section: {} for section in NAMED_SECTIONS}
    for (section, *name), fields in values.items():
        entry = SECTIONS[section].settings_class(**fields)
        if name:
            sections[section][name[0]] = entry
        else:
            sections[section] = entry
    config = Config(**sections, has_proxy_settings=bool(values.get(("proxy",))))
    return config.with_preset(config.server.preset)


def check_settings(raw: dict[str, Any], path: Path) -> tuple[dict[Key, dict[str, Any]], list[Problem]]:
    """The good values of each table, and everything that is wrong."""
    folder = path.absolute().parent
    problems: list[Problem] = []
    values: dict[Key, dict[str, Any]] = {}
    tables = _tables(raw, problems)
    for prefix, table in tables.items():
        known = SECTIONS[prefix[0]].settings
        values[prefix] = {}
        for name, value in table.items():
            if name not in known:
                problems.append(
                    Problem((*prefix, name), " is not a setting", _quoting_fix(prefix, name, value))
                )
                continue
            try:
                values[prefix][name] = known[name].value_type.check(value, folder)
            except BadValue as error:
                problems.append(bad_value((*prefix, name), error))
        if prefix[0] == "nodes" and len(values[prefix]) == len(table):
            problems += _check_node(prefix, values[prefix], folder)
    server = values.get(("server",), {})
    presets = {key[1]: fields for key, fields in values.items() if key[0] == "presets" and key[1:]}
    in_use = server.get("preset")
    if in_use and in_use not in presets:
        problems.append(Problem(("server", "preset"), f": there is no {in_use!r:.80}", list_presets(presets)))
    if "model" not in tables.get(("server",), {}):
        if in_use in presets and all(preset.get("model") for preset in presets.values()):
            server["model"] = presets[in_use]["model"]
        else:
            fix = "Name the model's GGUF file: `ds4ctl config set server.model FILE`."
            if raw.keys() == {"nodes"}:
                fix += " For the other nodes, use `ds4ctl fleet` or `--node NAME`."
            problems.append(Problem(("server", "model"), " is missing", fix))
    return values, problems


def _quoting_fix(table: Key, name: str, value: object) -> str | None:
    """TOML reads [presets.v4.1] as a table `1` inside the preset `v4`."""
    if len(table) == 2 and isinstance(value, dict) and value.keys() & SECTIONS[table[0]].settings:
        return f"A name with a dot needs quotes: [{format_key((table[0], f'{table[1]}.{name}'))[:120]}]."
    return None


def list_presets(names: Collection[str]) -> str:
    """The next step after naming a preset that does not exist."""
    if names:
        return f"The presets are {', '.join(names)}."
    return "The config has no presets. Add one: `ds4ctl config set presets.NAME.model FILE`."


def bad_value(key: Key, error: BadValue) -> Problem:
    return Problem(key, f": {error.problem}", f"{error.fix[0].upper()}{error.fix[1:]}.")


def _tables(raw: dict[str, Any], problems: list[Problem]) -> dict[Key, dict[str, Any]]:
    found: dict[Key, Any] = {}
    for section, content in raw.items():
        if section not in SECTIONS:
            is_section = isinstance(content, dict)
            what = " is not a section" if is_section else " is outside every section"
            problems.append(Problem((section,), what, is_section=is_section))
        elif section in NAMED_SECTIONS and isinstance(content, dict):
            found |= {(section, name): entry for name, entry in content.items()}
        else:
            found[section,] = content
    for prefix, content in found.items():
        if not isinstance(content, dict):
            header = f"{prefix[0]}.NAME" if prefix[0] in NAMED_SECTIONS else prefix[0]
            problems.append(Problem(prefix, " must be a section", f"Put its settings under [{header}]."))
    return {prefix: content for prefix, content in found.items() if isinstance(content, dict)}


def _check_node(key: Key, node: dict[str, Any], folder: Path) -> list[Problem]:
    """Check the node's settings against each other, and make a local home absolute."""
    ssh, home, events = node.get("ssh"), node.get("home"), node.get("vllm_events")
    if key[1] == "local":
        return [Problem(key, " takes the name of this node", "Give it another name.")]
    if bool(ssh or home) == bool(events):
        fix = "Give it `ssh` (and maybe `home`), or `home` alone, or `vllm_events` alone."
        return [Problem(key, " needs exactly one way to be reached", fix)]
    if home and not ssh:
        try:
            node["home"] = str(absolute_path(home, folder))
        except BadValue as error:
            return [bad_value((*key, "home"), error)]
    return []


def _rejection(problems: list[Problem], text: str, path: Path) -> BadInput:
    lines = key_lines(text)
    report = []
    for problem in problems[:_MOST_PROBLEMS]:
        # A key inside an inline table has the line of the table.
        holders = (problem.key[:length] for length in range(len(problem.key), 0, -1))
        line = next((lines[key] for key in holders if key in lines), None)
        report += [f"{path}{f', line {line}' if line else ''}: {problem.message}", problem.hint]
    if len(problems) > _MOST_PROBLEMS:
        report.append(f"There are {len(problems) - _MOST_PROBLEMS} more problems.")
    return BadInput(report[0], "\n".join(filter(None, report[1:])))
