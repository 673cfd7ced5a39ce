// An MCP server of the TypeScript SDK with the one tool whoami, behind a gateway that checks tokens.
//
//   node versioned-server.js <stateless|both|older> <port>
import { createServer } from "node:http";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { McpServer as OlderServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";

const [versions, port] = process.argv.slice(2);

function createNotesServer(Server, account) {
  const server = new Server({ name: "notes", version: "1" });
  server.registerTool("whoami", {}, () => ({ content: [{ type: "text", text: account }] }));
  return server;
}

const transportsBySessionId = new Map();

async function serveOlder(req, res) {
  let transport = transportsBySessionId.get(req.headers["mcp-session-id"]);
  if (!transport) {
    transport = new StreamableHTTPServerTransport({
      sessionIdGenerator: () => crypto.randomUUID(),
      onsessioninitialized: (id) => transportsBySessionId.set(id, transport),
    });
    await createNotesServer(OlderServer, req.headers["checked-account"]).connect(transport);
  }
  await transport.handleRequest(req, res);
}

const serveStateless = toNodeHandler(
  createMcpHandler(({ requestInfo }) => createNotesServer(McpServer, requestInfo.headers.get("checked-account")), {
    legacy: versions === "both" ? "stateless" : "reject",
  }),
);

createServer(versions === "older" ? serveOlder : serveStateless).listen(port, "127.0.0.1", () => console.log("listening"));
