// A recipe for LangChain: one adapter for each user, with one header and no OAuth code.
//
//   npm ci && node langchain.js http://127.0.0.1:8080 notes code
import { MCPAdapter } from "@langchain/mcp-adapters";
import { runRepl, sidecarUrl, upstreams } from "./repl.js";

function connect(user) {
  const adapter = new MCPAdapter({
    servers: Object.fromEntries(
      upstreams.map((name) => [name, { url: `${sidecarUrl}/${name}`, headers: { "X-End-User": user } }]),
    ),
  });
  return {
    // Give these to createAgent({ model, tools }) on each turn, since consent changes them.
    listTools: () => adapter.listTools(),
    // This is how an agent runs a model's tool call.
    async callTool(tool) {
      const message = await tool.invoke({ type: "tool_call", id: "1", name: tool.name, args: {} });
      return message.text;
    },
    close: () => adapter.close(),
  };
}

await runRepl(connect);
