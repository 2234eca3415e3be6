"""The JSON Schema for editors: `python -m elastic_agent.policy.schema` prints it."""

import json
from typing import Any

from elastic_agent.policy.model import RestartPolicy, as_written


def json_schema() -> str:
    schema = RestartPolicy.model_json_schema()
    sections = schema["$defs"]
    defaults = as_written(RestartPolicy())
    _tidy(schema, defaults)
    _tidy(sections["Timeouts"], defaults["timeouts"])
    _tidy(sections["Placement"], defaults["placement"])
    _tidy(sections["Stragglers"], defaults["stragglers"])
    _tidy(sections["Rule"], {"counts": True})
    _tidy(sections["When"], {})
    schema |= {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "torchrun-resilient restart policy",
        "description": schema["description"].partition("\n")[0],
        "patternProperties": {"^x-": {"description": "Ignored. A place to define anchors."}},
    }
    return json.dumps(schema, indent=2, sort_keys=True) + "\n"


def _tidy(section: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Give each key its default as it is written in a file."""
    for name, key in section["properties"].items():
        key.pop("title", None)
        key.pop("default", None)
        if name in defaults and "$ref" not in key:
            key["default"] = defaults[name]


if __name__ == "__main__":
    print(json_schema(), end="")
