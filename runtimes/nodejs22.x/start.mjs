// Hands over to AWS's runtime interface client.
import { run } from "./aws-lambda-ric/index.mjs";

await run(process.env.LAMBDA_TASK_ROOT, process.env._HANDLER);
