//go:build interop

package interop

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
)

// The issuer and the server both demand nonces. DPoP is enabled by the server's
// metadata, not by the configuration.
func TestDPoPAcrossReplicasAndRefreshes(t *testing.T) {
	f, p := newFleet(t), startProvider(t)
	p.configureUpstream(f, "/dpop")
	replicaA, replicaB := f.Start(), f.Start()
	replicaA.Connect("alice")
	replicaB.Connect("bob")
	replicas := []*harness.Agent{replicaA.NewAgent("alice"), replicaB.NewAgent("alice")}
	callConcurrently(t, replicas...)
	replicaA.NewAgent("bob").AssertAccount("bob")

	// A new nonce causes no refresh.
	challenges := p.getState().Events["resource use_dpop_nonce"]
	p.sendCommand("nonce")
	callConcurrently(t, replicas...)
	assertEqual(t, "both replicas were challenged", p.getState().Events["resource use_dpop_nonce"] >= challenges+2, true)
	p.assertEventCounts(map[string]int{"refresh_token": 0})

	// Each replica refreshes in turn, and the other uses the result. The third has
	// no nonce of the issuer's or the server's, and needs both within one call.
	replicaC := f.Start()
	for i, s := range []*harness.Sidecar{replicaA, replicaB, replicaC} {
		p.sendCommand("expire")
		p.sendCommand("nonce")
		s.NewAgent("alice").AssertAccount("alice")
		callConcurrently(t, replicas...)
		p.assertEventCounts(map[string]int{"refresh_token": i + 1, "rotation": i + 1})
	}
	assertEqual(t, "the issuer asked for nonces", p.getState().Events["use_dpop_nonce"] >= 3, true)
	p.assertEventCounts(map[string]int{"DPoP token": 5, "Bearer token": 0, "invalid_grant": 0, "revocation": 0,
		"resource failed validation": 0, "resource invalid_dpop_proof": 0})

	replicaA.Disconnect("alice")
	harness.WaitUntil(t, "the issuer to revoke the grant", func() bool { return p.getState().Events["revocation"] == 1 })
	p.assertNoSecretsLogged(replicaA, replicaB, replicaC)
}

// The issuer binds a public client's refresh token to the key, and not only its
// access token. DPoP is configured here, and the server does not require it.
func TestDPoPBindsAPublicClientsRefreshToken(t *testing.T) {
	f := newFleet(t)
	p := startProvider(t, providerClient{ID: "public", RedirectURIs: []string{f.CallbackURL("notes")}})
	f.Upstreams = fmt.Sprintf("upstream notes %s/bearer {\nissuer %[1]s\nclient_id public\nauthorize_param prompt consent\ndpop\n}", p.url)
	replicaA, replicaB := f.Start(), f.Start()
	replicaA.Connect("alice")
	for _, s := range []*harness.Sidecar{replicaA, replicaB} {
		s.NewAgent("alice").AssertAccount("alice")
		p.sendCommand("expire")
	}
	replicaA.NewAgent("alice").AssertAccount("alice")
	p.assertEventCounts(map[string]int{"refresh_token": 2, "DPoP token": 3, "Bearer token": 0, "invalid_grant": 0, "resource failed validation": 0})
}

// The tests above would prove little if the server accepted a token without its key.
func TestDPoPTokenIsRejectedWithoutAProof(t *testing.T) {
	f, p := newFleet(t), startProvider(t)
	p.configureUpstream(f, "/dpop")
	s := f.Start()
	s.Connect("alice")
	s.NewAgent("alice").AssertAccount("alice")

	for _, secret := range p.getState().Secrets {
		if strings.Count(secret, ".") == 2 { // the one JWT
			for _, scheme := range []string{"Bearer ", "DPoP "} {
				req := harness.Must(http.NewRequest(http.MethodPost, p.url+"/dpop", nil))(t)
				req.Header.Set("Authorization", scheme+secret)
				harness.Must(http.DefaultClient.Do(req))(t).Body.Close()
			}
		}
	}
	p.assertEventCounts(map[string]int{"resource failed validation": 2})
}
