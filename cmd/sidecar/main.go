// Sidecar is Caddy with MCP Sidecar's modules and commands.
//
//	sidecar dev https://mcp.example.com/mcp    try one server, with no configuration
//	sidecar run --config Caddyfile             serve
//	sidecar help                               list every command
package main

import "github.com/mcpsidecar/mcp-sidecar/internal/cli"

func main() { cli.Main() }
