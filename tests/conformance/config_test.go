//go:build conformance

package conformance

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math/big"
	"strings"
	"testing"

	"github.com/go-jose/go-jose/v4"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
)

// credentials are the values that a scenario provides for the configuration.
type credentials struct {
	ClientID     string `json:"client_id"`
	ClientSecret string `json:"client_secret"`
	PrivateKey   string `json:"private_key_pem"`
	WorkloadJWT  string `json:"valid_jwt"`
	IDPIssuer    string `json:"idp_issuer"`
	IDPClientID  string `json:"idp_client_id"`
	IDToken      string `json:"idp_id_token"`
}

// scenarioSettings are the settings that do not follow from a scenario's credentials.
var scenarioSettings = map[string]string{
	"auth/basic-cimd":                         "client_document https://conformance-test.local/client-metadata.json",
	"auth/2025-03-26-oauth-endpoint-fallback": "guess_endpoints",
	"auth/client-credentials-basic":           "grant client_credentials",
	"auth/client-credentials-jwt":             "grant client_credentials",
}

// configureScenario writes the scenario's part of the Caddyfile.
func configureScenario(t *testing.T, f *harness.Fleet, s scenario) {
	c, lines, global := s.Context, []string{scenarioSettings[s.Name]}, ""
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	if c.ClientID != "" {
		add("issuer %s\nclient_id %s", discoverIssuer(t, f, s.URL), c.ClientID)
	}
	if c.ClientSecret != "" {
		add("client_secret {file.%s}", harness.WriteFile(t, "secret", c.ClientSecret))
	}
	if c.PrivateKey != "" {
		add("private_key %s", harness.WriteFile(t, "key.pem", c.PrivateKey))
	}
	if c.WorkloadJWT != "" {
		add("grant jwt_bearer %s", harness.WriteFile(t, "jwt", c.WorkloadJWT))
	}
	if c.IDToken != "" {
		add("grant id_jag\nidp_issuer %s\nidp_client_id %s", c.IDPIssuer, c.IDPClientID)
		keys := harness.WriteFile(t, "keys.json", string(harness.Must(json.Marshal(recoverPublicKeys(t, c.IDToken)))(t)))
		global = fmt.Sprintf("agent_user jwt {\nissuer %s\naudience %s\nkeys %s\n}\n", c.IDPIssuer, c.IDPClientID, keys)
	}
	f.Upstreams = fmt.Sprintf("%supstream %s %s {\n%s\n}\n", global, upstream, s.URL, strings.Join(lines, "\n"))
}

// discoverIssuer runs `sidecar check`, which fails without a client but still reports the issuer.
func discoverIssuer(t *testing.T, f *harness.Fleet, url string) string {
	out, err := f.NewSidecar().Command("check", url, "--json").Output()
	var report struct{ Issuer string }
	if json.Unmarshal(out, &report) != nil || report.Issuer == "" {
		t.Fatalf("sidecar check has no iss parameter: %v\n%s", err, out)
	}
	return report.Issuer
}

// recoverPublicKeys recovers the two public keys that can have made an ES256 signature (SEC 1
// section 4.1.6). The suite's identity provider publishes no key for the operator to pin.
//
//nolint:staticcheck // Only the deprecated methods do arithmetic on points.
func recoverPublicKeys(t *testing.T, jwt string) (set jose.JSONWebKeySet) {
	signed, encoded, _ := strings.CutLast(jwt, ".")
	signature := harness.Must(base64.RawURLEncoding.DecodeString(encoded))(t)
	digest := sha256.Sum256([]byte(signed))
	curve := elliptic.P256()
	order := curve.Params().N
	divideByR := func(n *big.Int) []byte {
		n.Mul(n, new(big.Int).ModInverse(new(big.Int).SetBytes(signature[:32]), order))
		return n.Mod(n, order).Bytes()
	}
	for _, parity := range []byte{2, 3} {
		// Q = (s/r)R - (z/r)G
		x, y := elliptic.UnmarshalCompressed(curve, append([]byte{parity}, signature[:32]...))
		x, y = curve.ScalarMult(x, y, divideByR(new(big.Int).SetBytes(signature[32:])))
		gx, gy := curve.ScalarBaseMult(divideByR(new(big.Int).Neg(new(big.Int).SetBytes(digest[:]))))
		x, y = curve.Add(x, y, gx, gy)
		set.Keys = append(set.Keys, jose.JSONWebKey{Key: &ecdsa.PublicKey{Curve: curve, X: x, Y: y}})
	}
	return set
}
