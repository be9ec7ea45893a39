#!/var/lang/bin/python3 -u
"""Hands over to AWS's runtime interface client."""

import os
import sys

from awslambdaric.__main__ import main  # type: ignore[import-not-found]  # It is in the image only.

sys.path.insert(0, os.environ["LAMBDA_TASK_ROOT"])
main([sys.argv[0], os.environ.get("_HANDLER") or "app.handler"])
