// Two ordinary Lambda handlers: `app.handler`, and `app.stream`, which answers bit by bit.
import { setTimeout as sleep } from "node:timers/promises";

export async function handler({ name = "world" }, context) {
  console.log(`greeting ${name}`);
  return { greeting: `Hello, ${name}!`, request: context.awsRequestId };
}

export const stream = awslambda.streamifyResponse(async ({ count = 3, pause_ms = 1000 }, response) => {
  response.setContentType("text/plain");
  for (let left = count; left > 0; left--) {
    response.write(`${left}\n`);
    await sleep(pause_ms);
  }
  response.end("Liftoff!\n");
});
