"""One client of the OpenAI Agents SDK, on the Python MCP SDK. Its commands are those of client.js.

python framework_client.py <url> <user>
"""

import asyncio
import json
import sys

from agents import set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from mcp.types import TextContent


async def run_command(server: MCPServerStreamableHttp, line: str) -> object:
    match line.split():
        case ["connect"]:
            await server.connect()
            return None
        case ["listTools"]:
            return [tool.name for tool in await server.list_tools()]
        case ["callTool", name]:
            result = await server.call_tool(name, {})
            return {"text": "".join(part.text for part in result.content if isinstance(part, TextContent))}
    raise ValueError(f"unknown command {line!r}")


async def run_commands(url: str, user: str) -> None:
    server = MCPServerStreamableHttp(params={"url": url, "headers": {"X-End-User": user}})
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps({"value": await run_command(server, line)}), flush=True)
    await server.cleanup()


set_tracing_disabled(True)
asyncio.run(run_commands(*sys.argv[1:]))
