"""Has every other operation of botocore's model refused by its name, for tests/tests/serve."""

from botocore import xform_name
from botocore.exceptions import ClientError
from endpoint import connect

SERVED = {
    *("CreateFunction", "UpdateFunctionCode", "UpdateFunctionConfiguration", "DeleteFunction"),
    *("GetFunction", "GetFunctionConfiguration", "ListFunctions", "Invoke", "InvokeWithResponseStream"),
}

client = connect(validates=False)
model = client.meta.service_model
others = set(model.operation_names) - SERVED
assert len(others) > 80
for name in sorted(others):
    shape = model.operation_model(name).input_shape
    in_path = [key for key, it in shape.members.items() if it.serialization.get("location") == "uri"]
    try:
        getattr(client, xform_name(name))(**dict.fromkeys(in_path, "go"))
    except ClientError as error:
        refusal = error.response["Error"]
        assert refusal["Code"] == "UnsupportedOperationException", (name, refusal)
        assert f"does not support {name};" in refusal["Message"], (name, refusal)
    else:
        raise AssertionError(f"not refused: {name}")
print("checked")
