"""Reads the stream of the Node.js example, deployed as `hello`, for tests/tests/serve."""

from endpoint import connect, stream

client = connect()

pieces, end = stream(client, "hello", '{"count": 2, "pause_ms": 1}')
assert (b"".join(pieces), end) == (b"2\n1\nLiftoff!\n", {})

# The handler sleeps for a day, and so cannot have ended.
answer = client.invoke_with_response_stream(FunctionName="hello", Payload='{"pause_ms": 86400000}')
assert next(iter(answer["EventStream"])) == {"PayloadChunk": {"Payload": b"3\n"}}
print("checked")
