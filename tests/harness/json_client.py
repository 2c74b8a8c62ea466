"""Requests to the JSON APIs of the servers that the tests start."""

import json
import urllib.request
from typing import Any


def send_request(method: str, url: str, document: object = None) -> Any:
    """Returns the response's JSON, or its text if it has another content type. Raises HTTPError for an error status."""
    body = None if document is None else json.dumps(document).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"}, method=method)
    with urllib.request.urlopen(request, timeout=120) as response:
        text = response.read().decode()
        return json.loads(text) if text and response.headers.get_content_subtype().endswith("json") else text
