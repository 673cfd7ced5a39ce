// One client of the TypeScript SDK. It reads one command per line, and prints each result as JSON.
//
//   node client.js <v1|v2> <revision|auto|pin> <url> <user>
import { createInterface } from "node:readline";

const [major, offer, url, user] = process.argv.slice(2);
const { Client, StreamableHTTPClientTransport } =
  major === "v2"
    ? await import("@modelcontextprotocol/client")
    : {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      };

const negotiation = { auto: { mode: "auto" }, pin: { mode: { pin: "2026-07-28" } } }[offer];
const options = negotiation ? { versionNegotiation: negotiation } : { supportedProtocolVersions: [offer] };
let listChangeCount = 0;
const listChanged = { tools: { autoRefresh: false, debounceMs: 0, onChanged: () => listChangeCount++ } };
const client = new Client({ name: "interop", version: "1" }, { listChanged, ...(major === "v2" && options) });
const transport = new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers: { "X-End-User": user } } });

// The SDK reports a reply that it cannot parse, or a broken stream, only here.
let firstError;
client.onerror = (error) => (firstError ??= error);

const commands = {
  async connect() {
    await client.connect(transport);
    return transport.protocolVersion;
  },
  listTools: async () => (await client.listTools()).tools.map((tool) => tool.name),
  countListChanges: () => listChangeCount,
  ping: () => client.ping(),
  async countNonTools() {
    const { prompts } = await client.listPrompts();
    const { resources } = await client.listResources();
    const { resourceTemplates } = await client.listResourceTemplates();
    return prompts.length + resources.length + resourceTemplates.length;
  },
  async callTool(name) {
    const { content, isError, _meta } = await client.callTool({ name, arguments: {} });
    return { text: content.map((part) => part.text).join(""), isError, ..._meta?.["mcp-sidecar/error"] };
  },
  closeSession: () => transport.terminateSession(),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [command, argument] = line.split(" ");
  try {
    const value = await commands[command](argument);
    if (firstError) throw firstError;
    console.log(JSON.stringify({ value }));
  } catch (error) {
    console.log(JSON.stringify({ error: String(error) }));
  }
}
await client.close();
