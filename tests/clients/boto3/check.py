"""Calls the server at ENDPOINT with boto3, for tests/tests/serve. The key is in the environment."""

import base64
import json

from botocore.exceptions import ClientError
from endpoint import connect


def refusal(client, **call):
    try:
        client.invoke(**call)
    except ClientError as error:
        return type(error).__name__, error.response["Error"]["Code"], error.response["Error"]["Message"]
    raise AssertionError(f"not refused: {call}")


client = connect()

answer = client.invoke(FunctionName="python", Payload='{"name": "Zoë"}'.encode(), LogType="Tail")
request = answer["ResponseMetadata"]["RequestId"]
assert (answer["StatusCode"], answer["ExecutedVersion"]) == (200, "$LATEST")
assert json.load(answer["Payload"]) == {"greeting": "Hello, Zoë!", "request": request}
tail = base64.b64decode(answer["LogResult"]).decode()
assert f"START RequestId: {request} Version: $LATEST\ngreeting Zoë\nEND RequestId: {request}\n" in tail, tail

answer = client.invoke(FunctionName="python", Payload=b"[]")
assert answer["FunctionError"] == "Unhandled"
assert json.load(answer["Payload"])["errorType"] == "AttributeError"
assert json.load(client.invoke(FunctionName="python")["Payload"])["greeting"] == "Hello, world!"

context = base64.b64encode(json.dumps({"custom": {"a": "é\r\nX: y"}}, indent=1).encode()).decode()
arn = "arn:aws:lambda:us-east-1:000000000000:function:go"
answer = json.load(client.invoke(FunctionName=arn, Qualifier="$LATEST", ClientContext=context)["Payload"])
assert (answer["Arn"], answer["Custom"]) == (arn + ":$LATEST", {"a": "é\r\nX: y"}), answer

assert (
    client.invoke(FunctionName="go", InvocationType="DryRun", Payload='{"Print": "dry"}')["StatusCode"] == 204
)
assert (
    client.invoke(FunctionName="go", InvocationType="Event", Payload='{"Print": "later"}')["StatusCode"]
    == 202
)

kind, _, message = refusal(client, FunctionName="absent")
assert kind == "ResourceNotFoundException" and "function:absent" in message
assert refusal(client, FunctionName="go", Payload="{")[0] == "InvalidRequestContentException"
assert refusal(client, FunctionName="go", Payload=" " * (7 << 20))[0] == "RequestTooLargeException"
for key, code in [("DUMMY", "InvalidSignatureException"), ("OTHER", "UnrecognizedClientException")]:
    stranger = connect(aws_access_key_id=key, aws_secret_access_key="not the secret")
    assert refusal(stranger, FunctionName="go")[1] == code

# A body that changes after it is signed.
client.meta.events.register("before-send", lambda request, **_: setattr(request, "body", b"[]"))
assert refusal(client, FunctionName="go", Payload=b"{}")[1] == "InvalidSignatureException"
print("checked")
