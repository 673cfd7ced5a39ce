package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"

	"github.com/mcpsidecar/mcp-sidecar/caddymodule"
)

// loadConfig reads the mcp_sidecar app from a Caddyfile, or from Caddy's JSON.
func loadConfig(path string) (caddymodule.Config, error) {
	var app caddymodule.Config
	text, err := os.ReadFile(path)
	if err != nil {
		return app, fmt.Errorf("%w; name the Caddyfile with --config", err)
	}
	if filepath.Ext(path) != ".json" {
		text, _, err = caddyconfig.GetAdapter("caddyfile").Adapt(text, map[string]any{"filename": path})
		if err != nil {
			return app, err
		}
	}
	var caddyConfig caddy.Config
	if err := json.Unmarshal(caddy.RemoveMetaFields(text), &caddyConfig); err != nil {
		return app, fmt.Errorf("reading %s: %w", path, err)
	}
	if caddyConfig.AppsRaw["mcp_sidecar"] == nil {
		return app, errors.New(path + " has no mcp_sidecar block")
	}
	if err := caddy.StrictUnmarshalJSON(caddyConfig.AppsRaw["mcp_sidecar"], &app); err != nil {
		return app, fmt.Errorf("reading %s: %w", path, err)
	}
	return app.Resolve()
}
