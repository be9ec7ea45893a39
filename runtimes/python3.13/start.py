"""Hands over to AWS's runtime interface client, with Lambda's search path."""

import os
import sys

from awslambdaric.__main__ import main  # type: ignore[import-not-found]  # It is in the root only.

# The client is loaded by now, so a zip's modules can override boto3 but not the client.
sys.path[:0] = [os.environ["LAMBDA_TASK_ROOT"], "/opt/python/lib/python3.13/site-packages", "/opt/python"]
main([sys.argv[0], os.environ["_HANDLER"]])
