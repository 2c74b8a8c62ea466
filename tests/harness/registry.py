"""A mock of a Confluent-API schema registry with BACKWARD compatibility, which Apache Avro's checker decides."""

import json
import time
from typing import Any

import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType


class MockRegistry:
    """Pass `handle_request` to `serve_json`."""

    def __init__(self) -> None:
        self.schemas: list[str] = []
        """A schema's id is its index plus 1."""
        self.subjects: dict[str, list[str]] = {}
        self.rejections: list[str] = []
        self.is_down = False
        self.rejects_schemas = False
        """If true, every new schema is rejected as incompatible."""
        self.delay_seconds = 0.0

    def handle_request(self, method: str, path: list[str], body: bytes) -> tuple[int, Any]:
        time.sleep(self.delay_seconds)
        if self.is_down:
            return _build_error(50301, "The registry is unavailable")
        schema = json.loads(body)["schema"] if body else ""
        match method, path:
            case "GET", ["config"]:
                return 200, {"compatibilityLevel": "BACKWARD"}
            case "GET", ["schemas", "types"]:
                return 200, ["AVRO"]
            case "GET", ["schemas", "ids", index_text] if 0 < int(index_text) <= len(self.schemas):
                return 200, {"schema": self.schemas[int(index_text) - 1]}
            case "GET", ["subjects"]:
                return 200, list(self.subjects)
            case "POST", ["subjects", subject, "versions"]:
                return self._register_schema(subject, schema)
            case "POST", ["compatibility", "subjects", subject, "versions", "latest"]:
                if subject not in self.subjects:
                    return _build_error(40401, "Subject not found")
                reader, writer = avro.schema.parse(schema), avro.schema.parse(self.subjects[subject][-1])
                result = ReaderWriterCompatibilityChecker().get_compatibility(reader, writer)
                return 200, {"is_compatible": result.compatibility is SchemaCompatibilityType.compatible}
            case _, ["subjects", subject, *_] if subject not in self.subjects:
                return _build_error(40401, "Subject not found")
            case "POST", ["subjects", subject] if schema in self.subjects[subject]:
                return 200, self._describe_version(subject, schema)
            case "GET", ["subjects", subject, "versions", "latest"]:
                return 200, self._describe_version(subject, self.subjects[subject][-1])
            case "GET", ["subjects", subject, "versions", index_text] if (
                0 < int(index_text) <= len(self.subjects[subject])
            ):
                return 200, self._describe_version(subject, self.subjects[subject][int(index_text) - 1])
            case _:
                return _build_error(40403, "Schema not found")

    def _register_schema(self, subject: str, schema: str) -> tuple[int, Any]:
        versions = self.subjects.setdefault(subject, [])
        if schema not in versions:
            reader = avro.schema.parse(schema)
            writer = avro.schema.parse(versions[-1]) if versions else reader
            result = ReaderWriterCompatibilityChecker().get_compatibility(reader, writer)
            if self.rejects_schemas or result.compatibility is not SchemaCompatibilityType.compatible:
                self.rejections.append(f"{subject}: {result.messages}")
                return _build_error(409, f"The schema is incompatible with an earlier one: {result.messages}")
            versions.append(schema)
            if schema not in self.schemas:
                self.schemas.append(schema)
        return 200, {"id": self._describe_version(subject, schema)["id"]}

    def _describe_version(self, subject: str, schema: str) -> dict[str, Any]:
        version = self.subjects[subject].index(schema) + 1
        return {"subject": subject, "version": version, "id": self.schemas.index(schema) + 1, "schema": schema}


def _build_error(code: int, message: str) -> tuple[int, Any]:
    """Confluent's codes start with the HTTP status."""
    return int(str(code)[:3]), {"error_code": code, "message": message}
