"""Reads the Go function's streamed responses with boto3, for tests/tests/serve."""

import base64
import json

from endpoint import connect, stream

client = connect()

pieces, end = stream(client, "go", '{"Do": "stream", "Size": 7000000}', LogType="Tail")
assert b"".join(pieces) == b"first\n" + b"x" * 7_000_000 + b"last\n"
assert "ErrorCode" not in end and b"Max Memory Used" in base64.b64decode(end["LogResult"]), end

pieces, end = stream(client, "go", '{"Do": "stream", "On": "half-way"}')
assert b"".join(pieces) == b"first\n"
assert (end["ErrorCode"], json.loads(end["ErrorDetails"])["errorMessage"]) == ("errorString", "half-way"), end

pieces, end = stream(client, "go", '{"Do": "fail"}')
assert not pieces and "as asked" in end["ErrorDetails"], end

pieces, end = stream(client, "go", '{"On": "in one piece"}')
assert (json.loads(b"".join(pieces))["Text"], end) == ("in one piece", {})

answer = client.invoke(FunctionName="go", Payload='{"Do": "stream", "On": "half-way"}')
assert (answer["FunctionError"], json.load(answer["Payload"])["errorMessage"]) == ("Unhandled", "half-way")
assert client.invoke(FunctionName="go", Payload='{"Do": "stream"}')["Payload"].read() == b"first\nlast\n"
print("checked")
