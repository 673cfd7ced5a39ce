//go:build interop

package interop

import (
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// The response takes longer than a call waits, and longer than the takeover of a lease that is not renewed.
func TestOIDCProviderSlowRefreshIsSentOnce(t *testing.T) {
	f, p := newFleet(t), startProvider(t)
	p.configureUpstream(f, "/bearer")
	replicaA, replicaB := f.Start(), f.Start()
	replicaA.Connect("alice")
	noStream := servers.AgentOptions{NoStream: true}
	aliceOnA, aliceOnB := replicaA.NewAgentFor("notes", "alice", noStream), replicaB.NewAgentFor("notes", "alice", noStream)

	p.sendCommand("delay?ms=46000")
	p.sendCommand("expire")
	aliceOnA.AssertError("whoami", "issuer_unavailable")
	harness.WaitUntil(t, "a call on the other replica to succeed", func() bool { return !aliceOnB.Call("whoami").IsError })
	aliceOnA.AssertAccount("alice")
	p.assertEventCounts(map[string]int{"refresh_token": 1, "invalid_grant": 0, "revocation": 0})

	p.sendCommand("delay?ms=0")
	p.sendCommand("expire")
	aliceOnB.AssertAccount("alice")
	p.assertEventCounts(map[string]int{"refresh_token": 2, "invalid_grant": 0, "revocation": 0})
	p.assertNoSecretsLogged(replicaA, replicaB)
}
