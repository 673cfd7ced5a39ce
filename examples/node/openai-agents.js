// A recipe for the OpenAI Agents SDK: one Agent and one set of servers for each user,
// with one header and no OAuth code.
//
//   npm ci && node openai-agents.js http://127.0.0.1:8080 notes code
import { Agent, MCPServerStreamableHttp, RunContext, setTracingDisabled } from "@openai/agents";
import { runRepl, sidecarUrl, upstreams } from "./repl.js";

// By default the SDK uploads traces to OpenAI, with tool results in them.
setTracingDisabled(true);

async function connect(user) {
  // Leave cacheToolsList off. Its cache is shared by the whole process, and would hide
  // the tools that consent adds.
  const mcpServers = upstreams.map(
    (name) =>
      new MCPServerStreamableHttp({
        name,
        url: `${sidecarUrl}/${name}`,
        requestInit: { headers: { "X-End-User": user } },
      }),
  );
  await Promise.all(mcpServers.map((server) => server.connect()));
  const agent = new Agent({ name: "recipe", mcpServers, mcpConfig: { includeServerInToolNames: true } });
  return {
    // With a model, run(agent, input) does these two.
    listTools: () => agent.getAllTools(new RunContext()),
    callTool: async (tool) => (await tool.invoke(new RunContext(), "{}")).text,
    close: () => Promise.all(mcpServers.map((server) => server.close())),
  };
}

await runRepl(connect);
