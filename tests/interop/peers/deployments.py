"""The command line and HTTP listeners that the Python MCP servers share."""

import argparse
import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp

READ_SCOPE = "notes:read"
WRITE_SCOPE = "notes:write"


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("origin", help="the public origin, at which a reverse proxy listens")
    parser.add_argument("initial_port", type=int, help="the port of the initial deployment")
    parser.add_argument("upgraded_port", type=int, help=f"the port of the deployment that requires {WRITE_SCOPE}")
    return parser


async def serve_apps(apps_by_port: dict[int, ASGIApp]) -> None:
    """Prints "listening" once every port is bound, and serves until the process is killed."""
    async with asyncio.TaskGroup() as tasks:
        for port, app in apps_by_port.items():
            listener = socket.create_server(("127.0.0.1", port))
            tasks.create_task(uvicorn.Server(uvicorn.Config(app)).serve([listener]))
        print("listening", flush=True)
