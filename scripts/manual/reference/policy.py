"""The tables of the restart policy's keys, from the policy's JSON Schema."""

import json
from typing import Any

from elastic_agent.policy import model, rules
from elastic_agent.policy.schema import json_schema
from elastic_agent.policy.values import duration_text
from scripts.manual.markdown import table

Schema = dict[str, Any]

_WORDS = {
    "boolean": "`true` or `false`",
    "integer": "integer",
    "number": "number",
    "string": "text",
}
# The schema gives only the type of these lists' items.
_LISTS = {
    "command": "command",
    "health_check": "command",
    "notify": "command",
    "rules": "list of rules",
    "exit_codes": "list of integers",
    "signals": "list of signals",
}


def sections() -> dict[str, str]:
    return {
        "general": _table(_rows(model.RestartPolicy)),
        "timeouts": _table(_rows(model.Timeouts, "timeouts.")),
        "placement": _table(_rows(model.Placement, "placement.")),
        "stragglers": _table(_rows(model.Stragglers, "stragglers.")),
        "bad steps": _table(_rows(model.BadSteps, "bad_steps.")),
        "rule": _table(_rows(model.Rule) + _rows(model.When, "when.")),
        "pauses": table(
            ("Schedule", "Pauses"),
            [("Long", _pauses(rules.AUTO_PAUSES)), ("Short", _pauses(rules.SHORT_PAUSES))],
        ),
    }


def _table(rows: list[tuple[str, ...]]) -> str:
    return table(("Key", "Type", "Default", "Meaning"), rows)


def _rows(section: Any, prefix: str = "") -> list[tuple[str, ...]]:
    schema = json.loads(json_schema())
    schema = schema["$defs"].get(section.__name__, schema)
    rows = []
    for name, field in section.model_fields.items():
        key = schema["properties"][name]
        if "$ref" not in key:  # A nested section has its own rows.
            default = "Required" if field.is_required() else _default(key)
            rows.append((f"`{prefix}{name}`", _type(name, key), default, key["description"]))
    return rows


def _default(key: Schema) -> str:
    if "default" not in key:
        return "Not set"
    return "`" + json.dumps(key["default"]).strip('"') + "`"


def _type(name: str, key: Schema) -> str:
    forms = key.get("anyOf", [key])
    if name == "stderr":
        return "regular expression"
    if forms[0].get("type") == "array":
        return _LISTS.get(name) or f"list of {_type(name, forms[0]['items'])}"
    words = []
    if any("pattern" in form for form in forms):  # A duration is a number, or text with units.
        words, forms = ["duration"], [form for form in forms if "const" in form]
    for form in forms:
        values = [form["const"]] if "const" in form else form.get("enum", [])
        words += [f"`{value}`" for value in values] or [_WORDS[form["type"]]]
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def _pauses(pauses: tuple[float, ...]) -> str:
    *first, last = map(duration_text, pauses)
    return f"{', '.join(first)}, and then {last} each time"
