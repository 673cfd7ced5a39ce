//go:build k8s

// Command agent is the agent's container in the cluster tests: a host application on
// port 3000, where /call?user=U also calls the tool whoami through the sidecar. It
// exits immediately on SIGTERM, which leaves the sidecar the least time.
package main

import (
	"encoding/json"
	"log"
	"net/http"
	"os"

	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func main() {
	http.Handle("/", servers.NewApp().Config.Handler)
	http.HandleFunc("/call", func(w http.ResponseWriter, r *http.Request) {
		result, err := callWhoami(r)
		if err != nil {
			result = servers.Result{IsError: true, Text: err.Error()}
		}
		_ = json.NewEncoder(w).Encode(result) // fails only if the test has disconnected
	})
	log.Fatal(http.ListenAndServe(":3000", nil))
}

func callWhoami(r *http.Request) (servers.Result, error) {
	agent, err := servers.NewAgent(r.Context(), os.Getenv("MCP_SIDECAR_URL")+"/notes", r.FormValue("user"), servers.AgentOptions{})
	if err != nil {
		return servers.Result{}, err
	}
	defer agent.Close()
	return agent.Call(r.Context(), "whoami")
}
