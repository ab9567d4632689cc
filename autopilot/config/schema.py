"""The JSON Schema of a policy file, for editors. It follows from the registered classes."""

from typing import Any

from pydantic import BaseModel

from autopilot.config.model import Config
from autopilot.config.policy import Comparison, Condition, MetricTest
from autopilot.engine.registry import ACTIONS, DETECTORS


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    definitions = schema["$defs"]

    def inline(model: type[BaseModel]) -> dict[str, Any]:
        part = model.model_json_schema()
        definitions.update(part.pop("$defs", {}))
        return part

    def accept(owner: dict[str, Any], key: str, *forms: dict[str, Any]) -> None:
        description = owner["properties"][key].get("description", "")
        owner["properties"][key] = {"description": description, "anyOf": list(forms)}

    def one_or_many(*forms: dict[str, Any]) -> list[dict[str, Any]]:
        return [*forms, {"type": "array", "items": {"anyOf": list(forms)}}]

    def closed(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "additionalProperties": False}

    null, boolean = {"type": "null"}, {"type": "boolean"}
    actions, bare = {}, []
    for name, action in ACTIONS.items():
        full = inline(action)
        shorthand = list(full["properties"].values())[:1]
        actions[name] = {"description": full.get("description", ""), "anyOf": [full, *shorthand]}
        if not full.get("required"):
            bare.append(name)
    definitions["Action"] = {"anyOf": [{"enum": bare}, closed(actions)]}
    test = {"anyOf": [inline(Comparison), {"type": ["boolean", "number", "string"]}]}
    policy = definitions["Policy"]
    accept(policy, "when", *one_or_many({"enum": list(DETECTORS)}, inline(Condition)))
    accept(policy, "do", *one_or_many({"$ref": "#/$defs/Action"}))
    evidence = {"type": "object", "additionalProperties": test}
    accept(policy, "if", *one_or_many(inline(MetricTest), evidence))
    accept(policy, "trial", {"$ref": "#/$defs/Trial"}, {"type": "integer"}, boolean, null)
    tuning = {name: inline(detector.Settings) for name, detector in DETECTORS.items()}
    accept(schema, "detectors", closed(tuning), null)
    words = {"enum": ["auto", "off", "none", False, None]}
    accept(schema, "clip_norm", {"type": "number", "exclusiveMinimum": 0}, words)
    accept(schema, "policies", *one_or_many({"$ref": "#/$defs/Policy"}), null)
    accept(schema, "snapshots", {"$ref": "#/$defs/Snapshots"}, {"enum": [True, None]})
    accept(schema, "checkpoint", {"$ref": "#/$defs/Checkpoints"}, boolean, null)
    accept(schema, "progress", {"enum": ["auto", "plain", "off"]}, boolean)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
