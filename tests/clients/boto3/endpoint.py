"""A client of the server at ENDPOINT, the first argument. The key is in the environment."""

import sys

import boto3
from botocore.config import Config


def connect(validates=True, **key):
    config = Config(
        read_timeout=600, retries={"total_max_attempts": 1}, proxies={}, parameter_validation=validates
    )
    return boto3.client("lambda", endpoint_url=sys.argv[1], region_name="eu-west-1", config=config, **key)


def stream(client, function, event, **more):
    """The pieces of a streamed response, and the event that ends it."""
    answer = client.invoke_with_response_stream(FunctionName=function, Payload=event, **more)
    *pieces, last = answer["EventStream"]
    return [it["PayloadChunk"]["Payload"] for it in pieces], last["InvokeComplete"]
