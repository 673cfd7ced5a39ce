package tests

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

type commandResult struct {
	stdout, stderr string
	succeeded      bool
}

// runCommand runs a command in the directory of the sidecar's Caddyfile, and asserts that it prints no secret.
func runCommand(t *testing.T, s *harness.Sidecar, args ...string) commandResult {
	t.Helper()
	var out, log bytes.Buffer
	cmd := s.Command(args...)
	cmd.Stdout, cmd.Stderr = &out, &log
	err := cmd.Run()
	if _, exited := errors.AsType[*exec.ExitError](err); err != nil && !exited {
		t.Fatal(err)
	}
	assertNotContains(t, "the output", out.String()+log.String(), servers.SecretPrefix, "hvs.", "DATA RACE")
	return commandResult{out.String(), log.String(), err == nil}
}

// mustRunCommand calls runCommand, and fails the test unless the command succeeds.
func mustRunCommand(t *testing.T, s *harness.Sidecar, args ...string) commandResult {
	t.Helper()
	result := runCommand(t, s, args...)
	if !result.succeeded {
		t.Fatalf("sidecar %v failed:\n%s%s", args, result.stdout, result.stderr)
	}
	return result
}

// assertCommandFails asserts a non-zero exit status, and output that contains each of expectedText.
func assertCommandFails(t *testing.T, result commandResult, expectedText ...string) {
	t.Helper()
	assertEqual(t, "success", result.succeeded, false)
	assertContains(t, "the output", result.stdout+result.stderr, expectedText...)
}

func parseJSON[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

type listedGrant struct{ User, Upstream, State string }

func listGrants(t *testing.T, s *harness.Sidecar, filters ...string) []listedGrant {
	t.Helper()
	return parseJSON[[]listedGrant](t, mustRunCommand(t, s, append([]string{"grants", "list", "--json"}, filters...)...).stdout)
}

func TestEveryCommandHasAnExampleAndCommonFlags(t *testing.T) {
	s := newFleet(t).NewSidecar()
	for _, command := range []string{"check", "grants list", "grants revoke", "grants import", "clients list", "clients reset"} {
		assertContains(t, command, mustRunCommand(t, s, append(strings.Fields(command), "--help")...).stdout, "Examples:\n  sidecar "+command, "--config", "--json")
	}
	assertCommandFails(t, runCommand(t, s, "grants", "lsit"))
	assertCommandFails(t, runCommand(t, s, "grants", "revoke"), "--user")
	assertCommandFails(t, runCommand(t, s, "grants", "list", "--config", "missing"), "missing", "--config")
}

func TestCheckShowsEachRequestAndChangesNothing(t *testing.T) {
	f := newFleet(t)
	s := f.NewSidecar()
	out := mustRunCommand(t, s, "check", "notes").stdout
	assertContains(t, "the report", out, "Vault: logged in", "401", "POST "+f.Notes.Endpoint(), "GET  "+f.Notes.URL+servers.ResourceMetadataPath,
		"GET  "+f.Issuer.URL+servers.IssuerMetadataPath, f.CallbackURL("notes"))
	assertEqual(t, "rows", f.Vault.ListKeys(t, harness.Mount, f.Prefix), nil)
	assertEqual(t, "requests to the issuer", listPaths(f.Issuer.Requests("/")), []string{servers.IssuerMetadataPath})

	f.Upstreams = out[strings.LastIndex(out, "\nupstream ")+1:]
	assertConsentAndRefresh(f, f.Start())
}

func TestCheckOfABareURLStopsAtTheFirstFailure(t *testing.T) {
	t.Parallel()
	f := harness.NewFleetOn(t, nil)
	s := f.NewSidecar()
	f.Issuer.Intercept(servers.IssuerMetadataPath, setField("registration_endpoint", nil))
	f.Notes.Intercept(servers.ResourceMetadataPath, setField("scopes_supported", []string{"read", "{$HOME}"}))
	result := runCommand(t, s, "check", f.Notes.Endpoint())
	assertCommandFails(t, result, "FAILED at registration", "<public_url>/callback/example", "client_id YOUR_CLIENT_ID", "issuer "+f.Issuer.URL)
	assertNotContains(t, "the block", result.stdout[strings.LastIndex(result.stdout, "\nupstream ")+1:], "$HOME")

	f.Notes.Intercept(servers.ResourceMetadataPath, setField("resource", "https://elsewhere.example\x1b[2J"))
	result = runCommand(t, s, "check", "--json", f.Notes.Endpoint())
	report := parseJSON[struct {
		OK       bool
		Requests []struct{ Status int }
		Failures []struct{ Step, Message string }
	}](t, result.stdout)
	assertEqual(t, "the report", fmt.Sprint(result.succeeded, report.OK, report.Requests, report.Failures[0].Step), "false false [{401} {200}]discovery")
	assertContains(t, "the message", report.Failures[0].Message, "`resource`", `\x1b`)
}

func TestCheckDetectsAnInsufficientPolicy(t *testing.T) {
	f := newFleet(t)
	f.Env = []string{"VAULT_TOKEN=" + f.Vault.CreateToken(t, harness.Mount, "another-prefix")}
	assertCommandFails(t, runCommand(t, f.NewSidecar(), "check", "notes"), "FAILED at store", "permission denied", f.Issuer.URL)
}

func TestCheckVerifiesAUserToken(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	assertContains(t, "a valid token", mustRunCommand(t, s, "check", "notes", "--user", "alice").stdout, "accepts the token", "Authorization: [hidden]")
	assertCommandFails(t, runCommand(t, s, "check", "notes", "--user", "bob"), "no grant")

	claims := base64.RawURLEncoding.EncodeToString([]byte(`{"aud":"https://graph.example"}`))
	f.Issuer.Intercept("/token", setField("access_token", "e30."+claims+"."+servers.SecretPrefix))
	s.Connect("bob")
	assertCommandFails(t, runCommand(t, s, "check", "notes", "--user", "bob"), "answered 401", `audience is "https://graph.example"`, `resource is "`+f.Notes.Endpoint())
	assertEqual(t, "refreshes", countRefreshes(f), 0)
}

func TestGrantsList(t *testing.T) {
	f := newFleet(t)
	notes := f.Upstreams
	f.Upstreams += "upstream other " + f.NewMCP(f.Issuer).Endpoint()
	s := f.Start()
	assertEqual(t, "none", listGrants(t, s), nil)
	for _, user := range []string{"alice", "bob", "gone", "\u202eevil"} {
		s.Connect(user)
	}
	s.ConnectTo("other", "alice")
	s.Disconnect("gone")
	f.Issuer.RevokeAccount("bob")
	s.Post("bob", formatRequest("ping"))

	assertEqual(t, "filtered by user", listGrants(t, s, "--user", "alice"), []listedGrant{{"alice", "notes", "connected"}, {"alice", "other", "connected"}})
	assertEqual(t, "filtered by upstream", listGrants(t, s, "--upstream", "other"), []listedGrant{{"alice", "other", "connected"}})
	assertEqual(t, "filtered by state", listGrants(t, s, "--state", "needs_consent"), []listedGrant{{"bob", "notes", "needs_consent"}})
	assertCommandFails(t, runCommand(t, s, "grants", "list", "--state", "dead"), "needs_consent")

	f.Upstreams = notes
	s.Reload()
	table := mustRunCommand(t, s, "grants", "list").stdout
	assertContains(t, "the table", table, "USER", "other (removed)", `"\u202eevil"`, servers.ReadScope)
	assertEqual(t, "table lines", strings.Count(table, "\n"), 5)
}

func TestClientsListAndReset(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	type listed []struct {
		Upstream string
		ID       string `json:"client_id"`
	}
	first := last(f.Issuer.Requests("/authorize")).Form.Get("client_id")
	assertEqual(t, "clients", parseJSON[listed](t, mustRunCommand(t, s, "clients", "list", "--json").stdout), listed{{"notes", first}})

	assertCommandFails(t, runCommand(t, s, "clients", "reset", "nope"), "nope")
	assertContains(t, "the reset", mustRunCommand(t, s, "clients", "reset", "notes").stdout, first)
	s.Connect("bob")
	assertEqual(t, "registrations", countRegistrations(f), 2)
	assertNotContains(t, "clients", mustRunCommand(t, s, "clients", "list").stdout, first)
	f.Issuer.InvalidateAccessTokens()
	s.NewAgent("alice").AssertAccount("alice")
}

func TestAuditNamesUserUpstreamAndOutcome(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	alice := s.NewAgent("alice")
	f.Issuer.InvalidateAccessTokens()
	alice.AssertError("write_note", "scope_required")
	f.Notes.SetOptions(servers.MCPOptions{RejectedAccounts: []string{"alice"}})
	alice.AssertError("whoami", "token_rejected")
	alice.AssertError("whoami", "token_rejected")
	s.Post("alice", formatRequest("ping"), "Mcp-Session-Id", "another's")
	s.Disconnect("alice")
	s.Do(http.MethodGet, s.URL("/last"), "", "X-End-User", `bob"}`)
	s.WaitForOutput(t, `"user_id":"bob\"}"`)

	var events []string
	for line := range strings.Lines(s.Output()) {
		if entry := parseJSON[struct{ Logger, Msg, User, Upstream, Outcome string }](t, line); entry.Logger == "mcp_sidecar.audit" && entry.User == "alice" {
			events = append(events, entry.Msg+" "+entry.Upstream+" "+entry.Outcome)
		}
	}
	assertEqual(t, "events", strings.Join(events, "\n"), `connect notes success
refresh notes success
refusal notes scope_required
refresh notes success
refusal notes token_rejected
refusal notes token_rejected
refusal notes wrong_session
disconnect notes success`)
	assertContains(t, "the access log", s.Output(), `"user_id":"alice"`)
}
