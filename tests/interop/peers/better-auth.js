// better-auth's MCP plugin as the issuer and token check of a TypeScript SDK server, with
// the one tool whoami. This file supplies the login and consent pages.
//
//   node better-auth.js <public origin> <initial port> <upgraded port>
//
// The deployment on the upgraded port also requires the scope notes:write.
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { DatabaseSync } from "node:sqlite";
import { mcp, requireMcpAuth } from "@better-auth/mcp";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { WebStandardStreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/webStandardStreamableHttp.js";
import { betterAuth } from "better-auth";
import { getMigrations } from "better-auth/db/migration";
import { toNodeHandler } from "better-auth/node";
import { jwt } from "better-auth/plugins";

const [origin, initialPort, upgradedPort] = process.argv.slice(2);
const resource = `${origin}/mcp`;
const password = randomBytes(16).toString("hex");

const options = {
  baseURL: origin,
  secret: randomBytes(32).toString("hex"),
  database: new DatabaseSync(":memory:"),
  telemetry: { enabled: false },
  emailAndPassword: { enabled: true },
  plugins: [
    jwt(),
    mcp({
      resource,
      loginPage: "/login",
      consentPage: "/consent",
      scopes: ["openid", "profile", "email", "offline_access", "notes:read", "notes:write"],
      allowDynamicClientRegistration: true,
      allowUnauthenticatedClientRegistration: true,
    }),
  ],
};
await (await getMigrations(options)).runMigrations();
const auth = betterAuth(options);

const namesByUserId = new Map();
for (const name of ["alice", "bob"]) {
  const { user } = await auth.api.signUpEmail({ body: { name, email: `${name}@example.com`, password } });
  namesByUserId.set(user.id, name);
}

// submitPage makes the API call of a page's script, and redirects to the URL in the reply.
async function submitPage(request, endpoint, fields) {
  const reply = await auth.handler(
    new Request(`${origin}/api/auth${endpoint}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", Origin: origin, Cookie: request.headers.get("Cookie") },
      body: JSON.stringify({ ...fields, oauth_query: new URL(request.url).search.slice(1) }),
    }),
  );
  if (!reply.ok) return reply;
  const { url } = await reply.json();
  const cookies = reply.headers.getSetCookie().map((cookie) => ["Set-Cookie", cookie]);
  return new Response(null, { status: 302, headers: [["Location", url], ...cookies] });
}

async function handleMcpRequest(request, claims) {
  if (request.method !== "POST") return new Response(null, { status: 405 });
  const server = new McpServer({ name: "notes", version: "1" });
  server.registerTool("whoami", {}, () => ({ content: [{ type: "text", text: namesByUserId.get(claims.sub) }] }));
  const transport = new WebStandardStreamableHTTPServerTransport();
  await server.connect(transport);
  return transport.handleRequest(request);
}

async function startDeployment(port, requiredScopes) {
  const handleProtectedRequest = requireMcpAuth(auth, handleMcpRequest, { resource, requiredScopes });
  async function routeRequest(request) {
    switch (new URL(request.url).pathname) {
      case "/mcp":
        return handleProtectedRequest(request);
      case "/login": {
        const name = new URLSearchParams(request.headers.get("Cookie").replaceAll("; ", "&")).get("app_user");
        return submitPage(request, "/sign-in/email", { email: `${name}@example.com`, password });
      }
      case "/consent":
        return submitPage(request, "/oauth2/consent", { accept: true });
      default:
        return auth.handler(request);
    }
  }
  await once(createServer(toNodeHandler(routeRequest)).listen(port, "127.0.0.1"), "listening");
}

await startDeployment(initialPort, ["notes:read"]);
await startDeployment(upgradedPort, ["notes:read", "notes:write"]);
console.log("listening");
