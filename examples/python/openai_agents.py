"""A recipe for the OpenAI Agents SDK: one set of servers for each user, with one header and no OAuth code.

    python openai_agents.py http://127.0.0.1:8080 notes code

Your input replaces the model. Type "alice" to list her tools, and "alice <tool>" to call one.
"""

import asyncio
import sys
from contextlib import AsyncExitStack

from agents import Agent, FunctionTool, RunContextWrapper, set_tracing_disabled
from agents.mcp import MCPServer, MCPServerStreamableHttp
from agents.tool_context import ToolContext


async def connect_servers(stack: AsyncExitStack, sidecar_url: str, upstreams: list[str], user: str) -> list[MCPServer]:
    """Opens a session with each upstream for user. Closing stack closes them."""
    servers: list[MCPServer] = []
    for upstream in upstreams:
        # Leave cache_tools_list off: a cached list would hide the tools that consent adds.
        server = MCPServerStreamableHttp(
            name=upstream, params={"url": f"{sidecar_url}/{upstream}", "headers": {"X-End-User": user}}
        )
        servers.append(await stack.enter_async_context(server))
    return servers


async def list_tools(servers: list[MCPServer]) -> list[FunctionTool]:
    """Returns the current tools, named <upstream>__<tool>. Give them to Agent(tools=...) on each turn.

    Agent(mcp_servers=servers) also works, but raises UserError if two servers have a tool of the same name.
    """
    tools = []
    for server in servers:
        for tool in await Agent(name=server.name, mcp_servers=[server]).get_mcp_tools(RunContextWrapper(None)):
            if isinstance(tool, FunctionTool):
                tool.name = f"{server.name}__{tool.name}"
                tools.append(tool)
    return tools


async def call_tool(tool: FunctionTool) -> str:
    """Calls tool without arguments, as Runner.run does for a model's tool call, and returns the text."""
    context = ToolContext(None, tool_name=tool.name, tool_call_id="1", tool_arguments="{}")
    output = await tool.on_invoke_tool(context, "{}")
    return str(output["text"] if isinstance(output, dict) else output)


async def run_commands(sidecar_url: str, upstreams: list[str]) -> None:
    """Prints one line for each line of standard input."""
    servers_by_user: dict[str, list[MCPServer]] = {}
    tools_by_user: dict[str, dict[str, FunctionTool]] = {}
    async with AsyncExitStack() as stack:
        while line := await asyncio.to_thread(sys.stdin.readline):
            user, _, tool_name = line.strip().partition(" ")
            if not user:
                continue
            if user not in servers_by_user:
                servers_by_user[user] = await connect_servers(stack, sidecar_url, upstreams, user)
            # A model can call only the tools of the last list.
            if not tool_name or user not in tools_by_user:
                tools_by_user[user] = {tool.name: tool for tool in await list_tools(servers_by_user[user])}
            tools = tools_by_user[user]
            if not tool_name:
                print(*tools, flush=True)
            elif tool_name in tools:
                print(await call_tool(tools[tool_name]), flush=True)
            else:
                print(f"failed: unknown tool {tool_name!r}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit("usage: python openai_agents.py <sidecar URL> <upstream>...")
    # By default the SDK uploads traces to OpenAI, with tool results in them.
    set_tracing_disabled(True)
    asyncio.run(run_commands(sys.argv[1], sys.argv[2:]))
