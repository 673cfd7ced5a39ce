package tests

import (
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestRunsFromJSONAndFromAFileSavedOnWindows(t *testing.T) {
	f := newFleet(t)
	s := f.NewSidecar()
	expectedJSON := mustRunCommand(t, s, "adapt").stdout
	overwriteFile(t, s.ConfigPath(), "\ufeff"+strings.ReplaceAll(string(harness.Must(os.ReadFile(s.ConfigPath()))(t)), "\n", "\r\n"))
	assertEqual(t, "with a BOM and CRLF", mustRunCommand(t, s, "adapt").stdout, expectedJSON)

	config := harness.WriteFile(t, "caddy.json", expectedJSON)
	s.Run("--config", config)
	assertConsentAndRefresh(f, s)
	assertContains(t, "a command", mustRunCommand(t, s, "grants", "list", "--config", config).stdout, "alice")
	assertContains(t, "the log", s.Output(), `"address":"unix/`)
}

func TestStartsWithoutTheNetwork(t *testing.T) {
	f := newFleet(t)
	unresponsive := harness.Must(net.Listen("tcp", "127.0.0.1:0"))(t) // never responds
	defer unresponsive.Close()
	f.Store = fmt.Sprintf("vault http://%s {\nprefix p\n}", unresponsive.Addr())
	s := f.Start()
	for _, path := range []string{"/healthz", "/readyz"} {
		assertEqual(t, path, s.Do(http.MethodGet, "http://"+s.OpsAddress+path, "").Body, "ok\n")
	}
	reply := s.Post("alice", `{"jsonrpc":"2.0","method":"notifications/cancelled"}`)
	assertEqual(t, "a call", summarizeReply(reply)+" "+reply.Header.Get("Retry-After"), "503 store_unavailable 1")
	assertEqual(t, "calls forwarded", len(f.Notes.Requests("/")), 0)
}

func TestMetricsStartAtZeroAndSurviveAReload(t *testing.T) {
	f := newFleet(t)
	vault := startVaultProxy(f, "")
	// The change feed is polled, and makes a replica read a changed grant once more.
	countOtherVaultRequests := func() int {
		rows := "/v1/" + harness.Mount + "/data/" + f.Prefix
		return len(slices.DeleteFunc(vault.Requests("/"), func(r servers.Request) bool {
			return r.Path == rows+"/changes" || strings.HasPrefix(r.Path, rows+"/grants/")
		}))
	}
	s := f.Start()
	for _, name := range []string{"requests_total", "token_requests_total", "refreshes_suppressed_total", "retries_total", "breaker_open",
		"token_request_duration_seconds_count", "added_latency_seconds_count"} {
		assertEqual(t, name, s.SumMetric(name, `upstream="notes"`), 0)
	}
	assertEqual(t, "unsaved grants", s.SumMetric("unsaved_grants"), 0)
	assertConsentAndRefresh(f, s)
	s.Do(http.MethodPost, s.URL("/made-up-by-the-agent"), "", userHeader("alice")...)
	requestCount, measuredCount := countOtherVaultRequests(), s.SumMetric("vault_request_duration_seconds_count")

	f.Upstreams += "upstream added " + f.NewMCP(f.Issuer).Endpoint()
	s.Reload()
	assertEqual(t, "token requests", s.SumMetric("token_requests_total"), float64(len(f.Issuer.Requests("/token"))))
	s.NewAgent("alice").AssertAccount("alice")
	assertEqual(t, "Vault requests after a reload, except one in the background", countOtherVaultRequests()-requestCount <= 1, true)
	assertEqual(t, "the count of Vault requests is kept", s.SumMetric("vault_request_duration_seconds_count") >= measuredCount, true)
	assertEqual(t, "logins", strings.Count(s.Output(), "logged in to Vault"), 1)
	assertNotContains(t, "the metrics", s.FetchMetrics(), "alice", "made-up")
}

func TestAdminAPIIsPrivateAndNoConfigIsSaved(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	socket := regexp.MustCompile(`"admin endpoint started","address":"unix/([^"]+)"`).FindStringSubmatch(s.Output())
	if socket == nil {
		t.Fatalf("the admin API is not on a socket:\n%s", s.Output())
	}
	assertEqual(t, "the socket directory's mode", harness.Must(os.Stat(filepath.Dir(socket[1])))(t).Mode().Perm(), 0o700)

	mustRunCommand(t, s, "reload", "--force")
	err := filepath.WalkDir(s.Home, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && path != s.ConfigPath() {
			assertNotContains(t, path, string(harness.Must(os.ReadFile(path))(t)), f.Prefix)
		}
		return err
	})
	assertEqual(t, "looking for a saved config", err, nil)

	// An open stream does not delay the exit.
	s.NewAgent("alice").AssertAccount("alice")
	s.NewAgent("bob")
	s.Stop()
	assertNotContains(t, "the log", s.Output(), `"level":"error"`)
}

func TestAdminAPIIsDisabledWithoutAPrivateDirectory(t *testing.T) {
	f := newFleet(t)
	tempDirectory := t.TempDir()
	assertEqual(t, "creating the directory first", os.Mkdir(filepath.Join(tempDirectory, fmt.Sprint("mcp-sidecar-", os.Getuid())), 0o755), nil)
	f.Env = append(f.Env, "TMPDIR="+tempDirectory)
	s := f.Start()
	assertContains(t, "the log", s.Output(), `"admin endpoint started","address":"closed/`)
	s.Reload()
	assertConsentAndRefresh(f, s)
}

func TestDev(t *testing.T) {
	t.Parallel()
	f := harness.NewFleetOn(t, nil)
	// A stub for the desktop's browser launcher, which prints the link.
	binDirectory := t.TempDir()
	for _, name := range []string{"xdg-open", "open"} {
		assertEqual(t, "writing "+name, os.WriteFile(filepath.Join(binDirectory, name), []byte("#!/bin/sh\necho \"opened $1 .\"\n"), 0o700), nil)
	}
	f.Env = []string{"PATH=" + binDirectory}
	dev := harness.Must(harness.StartProcess(f.NewSidecar().Command("dev", "--port", "0", f.Notes.Endpoint())))(t)
	defer dev.Kill()
	dev.WaitForOutput(t, " .\n")
	endpoint := regexp.MustCompile(`MCP client at (\S+)`).FindStringSubmatch(dev.Output())[1]
	link := regexp.MustCompile(`opened (\S+)`).FindStringSubmatch(dev.Output())[1]

	f.CompleteConsent("me", link)
	agent := harness.Must(servers.NewAgent(t.Context(), endpoint, "", servers.AgentOptions{}))(t)
	defer agent.Close()
	f.Issuer.InvalidateAccessTokens()
	assertEqual(t, "whoami", harness.Must(agent.Call(t.Context(), "whoami"))(t).Text, "me")
	for name, header := range map[string][]string{"a web page": {"Origin", "https://evil.example"}, "DNS rebinding": {"Host", "evil.example"}} {
		assertEqual(t, name, summarizeReply(f.NewSidecar().Do(http.MethodPost, endpoint, formatRequest("ping"), header...)), "403 no_user")
	}

	dev.Signal(os.Interrupt)
	harness.Receive(t, dev.Exited, "the process to exit")
	assertEqual(t, "a clean exit", dev.Cmd.ProcessState.Success(), true)
	assertContains(t, "the output", dev.Output(), servers.ResourceMetadataPath, servers.IssuerMetadataPath, "/register",
		"grant_type=authorization_code", "grant_type=refresh_token", "Authorization: [hidden]")
	f.AssertNoSecret("the output", dev.Output())
}

func TestDemo(t *testing.T) {
	t.Parallel()
	demo := filepath.Join(t.TempDir(), "demo")
	if out, err := exec.Command("go", "build", "-o", demo, "../examples/demo").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	runDemo := func(t *testing.T, env ...string) string {
		cmd := exec.Command(demo)
		cmd.Env = append([]string{"HOME=" + t.TempDir()}, env...)
		out, err := cmd.CombinedOutput()
		assertEqual(t, "the demo's error", err, nil)
		assertContains(t, "the demo's output", string(out), "-> alice", "-> bob", "Done: 3 refreshes, 0 refresh tokens reused")
		assertNotContains(t, "the demo's output", string(out), servers.SecretPrefix)
		return string(out)
	}
	t.Run("in memory", func(t *testing.T) { assertContains(t, "the demo's output", runDemo(t), "store memory") })
	t.Run("on Vault", func(t *testing.T) {
		vault := harness.SharedVault(t)
		out := runDemo(t, "VAULT_ADDR="+vault.Address, "VAULT_TOKEN="+vault.Root.Token())
		assertEqual(t, "grants", len(vault.ListKeys(t, "secret", regexp.MustCompile(`demo-\w+`).FindString(out)+"/grants")), 2)
	})
}

func TestReloadDropsTheMetricsOfARemovedUpstreamOnly(t *testing.T) {
	f := newFleet(t)
	notes := f.Upstreams
	both := notes + "upstream spare " + f.Notes.Endpoint() + "/spare\n"
	f.Upstreams = both
	s := f.Start()
	s.Post("alice", formatRequest("ping"))

	f.Upstreams = notes
	s.Reload()
	assertNotContains(t, "the metrics", s.FetchMetrics(), `upstream="spare"`)
	assertEqual(t, "requests before the reload", s.SumMetric("requests_total", `upstream="notes"`), 1)

	f.Upstreams = both
	s.Reload()
	assertEqual(t, "the breaker of a restored upstream", s.SumMetric("breaker_open", `upstream="spare"`), 0)
}
