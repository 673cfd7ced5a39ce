// One client of an agent framework, with its default settings. Its commands are those of client.js.
//
//   node framework-client.js <ai-sdk|mastra> <url> <user>
import { createInterface } from "node:readline";

const [framework, url, user] = process.argv.slice(2);
const headers = { "X-End-User": user };

const connectors = {
  async "ai-sdk"() {
    const { createMCPClient } = await import("@ai-sdk/mcp");
    const client = await createMCPClient({ transport: { type: "http", url, headers } });
    return { getTools: () => client.tools(), close: () => client.close() };
  },
  async mastra() {
    const { MCPClient } = await import("@mastra/mcp");
    const client = new MCPClient({ servers: { notes: { url: new URL(url), requestInit: { headers } } } });
    return { getTools: async () => (await client.listToolsets()).notes ?? {}, close: () => client.disconnect() };
  },
};

// Frameworks log to standard output, which carries the results.
const printLine = console.log;
console.log = console.info = console.debug = console.error;

let client;
const commands = {
  async connect() {
    client = await connectors[framework]();
  },
  listTools: async () => Object.keys(await client.getTools()),
  async callTool(name) {
    const tools = await client.getTools();
    try {
      const { content } = await tools[name].execute({}, { toolCallId: "1", messages: [] });
      return { text: content.map((part) => part.text).join("") };
    } catch (error) {
      // Mastra throws the text of a result with isError.
      if (error.id === "MCP_CLIENT_TOOL_EXECUTION_FAILED") return { text: error.message, isError: true };
      throw error;
    }
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [command, argument] = line.split(" ");
  try {
    printLine(JSON.stringify({ value: await commands[command](argument) }));
  } catch (error) {
    printLine(JSON.stringify({ error: String(error) }));
  }
}
await client?.close();
