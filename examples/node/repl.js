// Reads commands in place of a model. Type "alice" to list her tools, and "alice <tool>" to
// call one. A recipe's connect(user) runs once for each user.
import { createInterface } from "node:readline";

export const [sidecarUrl, ...upstreams] = process.argv.slice(2);

export async function runRepl(connect) {
  if (upstreams.length === 0) {
    console.error("usage: node <recipe> <sidecar URL> <upstream>...");
    process.exit(2);
  }
  const clientsByUser = new Map();

  async function runCommand(user, name) {
    if (!clientsByUser.has(user)) clientsByUser.set(user, await connect(user));
    const client = clientsByUser.get(user);
    // A model can call only the tools of the last list.
    if (!name || !client.listedTools) client.listedTools = await client.listTools();
    if (!name) return client.listedTools.map((tool) => tool.name).join(" ");
    const tool = client.listedTools.find((tool) => tool.name === name);
    if (!tool) throw new Error(`there is no tool ${name}`);
    return client.callTool(tool);
  }

  for await (const line of createInterface({ input: process.stdin })) {
    console.log(await runCommand(...line.split(" ")).catch((error) => `failed: ${error.message}`));
  }
  await Promise.all([...clientsByUser.values()].map((client) => client.close()));
}
