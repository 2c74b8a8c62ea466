"""A mock of Apicurio Registry: versions 2 and 3 of its API, and Confluent's API at the root.

It compares schemas byte for byte, as Apicurio does for its converters. Content ids are also Confluent's ids, and no
global id equals a content id.
"""

import json
from dataclasses import dataclass
from typing import Any

from .json_server import JsonRequest
from .registry import MockRegistry

FIRST_GLOBAL_ID = 10_001
NOT_FOUND = 404, {"error_code": 404, "message": "No artifact or content was found"}


@dataclass(frozen=True)
class ArtifactVersion:
    group: str
    artifact: str
    schema: str


class MockApicurioRegistry(MockRegistry):
    """Pass `route_request` to `serve_requests`."""

    def __init__(self) -> None:
        super().__init__()
        self.versions: list[ArtifactVersion] = []
        """A version's global id is its index plus FIRST_GLOBAL_ID."""

    def get_schema(self, schema_id: int) -> str | None:
        """Accepts a global id or a content id."""
        if 0 <= schema_id - FIRST_GLOBAL_ID < len(self.versions):
            return self.versions[schema_id - FIRST_GLOBAL_ID].schema
        return self.schemas[schema_id - 1] if 0 < schema_id <= len(self.schemas) else None

    def route_request(self, request: JsonRequest) -> tuple[int, Any]:
        if request.path[:2] != ["apis", "registry"]:
            return self.handle_request(request.method, request.path, request.body)
        match request.method, request.path[2:]:
            case "GET", [_, "system", "info"]:
                return 200, {"name": "mock"}
            case "GET", [_, "ids", _, _, "references"]:
                return 200, []
            case "GET", [_, "ids", kind, id_text] if (kind == "globalIds") == (int(id_text) >= FIRST_GLOBAL_ID):
                schema = self.get_schema(int(id_text))
                return (200, json.loads(schema)) if schema else NOT_FOUND
            case "POST", ["v2", "groups", group, "artifacts"]:
                has_wrapper = "create.extended" in request.headers["Content-Type"]
                schema = json.loads(request.body)["content"] if has_wrapper else request.body.decode()
                return 200, self._add_version(ArtifactVersion(group, request.headers["X-Registry-ArtifactId"], schema))
            case "POST", ["v3", "groups", group, "artifacts"]:
                creation = json.loads(request.body)
                schema = creation["firstVersion"]["content"]["content"]
                return 200, {"version": self._add_version(ArtifactVersion(group, creation["artifactId"], schema))}
            case "POST", ["v2", "groups", group, "artifacts", artifact, "meta"]:
                version = ArtifactVersion(group, artifact, request.body.decode())
                return (200, self._describe_artifact(version)) if version in self.versions else NOT_FOUND
            case "POST", ["v3", "search", "versions"]:
                version = ArtifactVersion(request.query["groupId"], request.query["artifactId"], request.body.decode())
                return 200, {"versions": [self._describe_artifact(version)] if version in self.versions else []}
            case "GET", [_, "groups", group, "artifacts", artifact, "versions"]:
                versions = [self._describe_artifact(version) for version in self._list_versions(group, artifact)]
                page = versions[int(request.query.get("offset", 0)) :][: int(request.query.get("limit", 20))]
                return (200, {"versions": page, "count": len(versions)}) if versions else NOT_FOUND
            case _:
                return NOT_FOUND

    def _list_versions(self, group: str, artifact: str) -> list[ArtifactVersion]:
        return [version for version in self.versions if (version.group, version.artifact) == (group, artifact)]

    def _add_version(self, version: ArtifactVersion) -> dict[str, Any]:
        if version.schema not in self.schemas:
            self.schemas.append(version.schema)
        if version not in self.versions:
            self.versions.append(version)
            self.subjects.setdefault(version.artifact, []).append(version.schema)
        return self._describe_artifact(version)

    def _describe_artifact(self, version: ArtifactVersion) -> dict[str, Any]:
        return {
            "id": version.artifact,
            "groupId": version.group,
            "globalId": self.versions.index(version) + FIRST_GLOBAL_ID,
            "contentId": self.schemas.index(version.schema) + 1,
            "version": str(self._list_versions(version.group, version.artifact).index(version) + 1),
            "type": "AVRO",
        }
