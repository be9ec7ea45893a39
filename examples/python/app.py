"""An ordinary Lambda handler."""

from typing import Protocol


class Context(Protocol):
    aws_request_id: str


def handler(event: dict[str, object], context: Context) -> dict[str, str]:
    name = event.get("name", "world")
    print(f"greeting {name}")
    return {"greeting": f"Hello, {name}!", "request": context.aws_request_id}
