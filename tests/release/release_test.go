//go:build release

// Package release installs the sidecar by each supported method, outside the checkout, and runs a
// smoke test on it.
package release

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
)

const (
	module  = "github.com/mcpsidecar/mcp-sidecar"
	version = "0.9.9-test"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestArchive(t *testing.T) {
	dir := t.TempDir()
	name := fmt.Sprintf("mcp-sidecar_%s_%s_%s", version, runtime.GOOS, runtime.GOARCH)
	mustRunCommand(t, dir, filepath.Join(harness.RepositoryRoot(), "scripts", "dist"), version, ".", runtime.GOOS+"/"+runtime.GOARCH)
	mustRunCommand(t, dir, "shasum", "-a", "256", "--check", "SHA256SUMS")
	mustRunCommand(t, dir, "tar", "-xzf", name+".tar.gz")
	binary := filepath.Join(dir, name, "sidecar")
	mustRunCommand(t, filepath.Dir(binary), binary, "adapt", "--config", "Caddyfile.example")
	checkVersion(t, binary)
	runSmokeTest(t, binary)
}

func TestGoInstall(t *testing.T) {
	publishModule(t)
	dir := t.TempDir()
	t.Setenv("GOBIN", dir)
	mustRunCommand(t, dir, "go", "install", module+"/cmd/sidecar@v"+version)
	checkVersion(t, filepath.Join(dir, "sidecar"))
	runSmokeTest(t, filepath.Join(dir, "sidecar"))
}

func TestModuleInASmallCaddy(t *testing.T) { buildCaddyWith(t, "metrics") }

// This is what xcaddy builds.
func TestModuleInAStandardCaddy(t *testing.T) { buildCaddyWith(t, "standard") }

const caddyMainTemplate = `package main

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/%s"
	_ "%s/caddymodule"
)

func main() { caddycmd.Main() }
`

func buildCaddyWith(t *testing.T, caddyModules string) {
	publishModule(t)
	dir := filepath.Dir(harness.WriteFile(t, "main.go", fmt.Sprintf(caddyMainTemplate, caddyModules, module)))
	mustRunCommand(t, dir, "go", "mod", "init", "example.com/caddy")
	mustRunCommand(t, dir, "go", "get", module+"@v"+version)
	mustRunCommand(t, dir, "go", "build", "-mod=mod", "-o", "caddy")
	runSmokeTest(t, filepath.Join(dir, "caddy"))
}

// A dependent module ignores replace directives, and `go install` rejects them.
func TestModuleHasNoReplace(t *testing.T) {
	text := mustRunCommand(t, harness.RepositoryRoot(), "go", "mod", "edit", "-json")
	if strings.Contains(text, `"Old"`) {
		t.Error("go.mod has a replace")
	}
}

// publishModule tags the working tree in a repository of its own, and has Go fetch the module
// from there. Go gets a module cache of its own too, so that the tag is not cached.
func publishModule(t *testing.T) {
	repo := t.TempDir()
	t.Setenv("GIT_ALLOW_PROTOCOL", "file")
	t.Setenv("GIT_CONFIG_GLOBAL", harness.WriteFile(t, "gitconfig",
		fmt.Sprintf("[user]\nname = test\nemail = test@example.com\n[url \"file://%s\"]\ninsteadOf = https://%s\n", repo, module)))
	mustRunCommand(t, repo, "git", "init")
	mustRunCommand(t, repo, "git", "--work-tree", harness.RepositoryRoot(), "add", "--all")
	mustRunCommand(t, repo, "git", "commit", "--message", "Release")
	mustRunCommand(t, repo, "git", "tag", "v"+version)

	t.Setenv("GOPROXY", "file://"+mustRunCommand(t, repo, "go", "env", "GOMODCACHE")+"/cache/download,"+mustRunCommand(t, repo, "go", "env", "GOPROXY"))
	t.Setenv("GOMODCACHE", t.TempDir())
	t.Setenv("GOPRIVATE", module)
	// As in scripts/dist, so that they share compiled packages.
	t.Setenv("GOFLAGS", "-modcacherw -trimpath")
	t.Setenv("CGO_ENABLED", "0")
}

func mustRunCommand(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "PWD="+dir)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return strings.TrimSpace(string(out))
}

func checkVersion(t *testing.T, binary string) {
	actual := mustRunCommand(t, t.TempDir(), binary, "version")
	if !strings.HasPrefix(actual, "sidecar "+version+", Caddy v2.") {
		t.Errorf("the version is %q", actual)
	}
}

// runSmokeTest connects two users, refreshes their tokens, and finds them again after a restart.
// It has tracing on.
func runSmokeTest(t *testing.T, binary string) {
	t.Setenv("SIDECAR_BINARY", binary)
	f := harness.NewFleet(t)
	collector := f.EnableTracing()
	first, users := f.Start(), []string{"alice", "bob"}
	if first.Cmd.Path != binary {
		t.Fatalf("the running binary is %s, expected %s", first.Cmd.Path, binary)
	}
	for _, user := range users {
		agent := first.NewAgent(user)
		f.CompleteConsent(user, agent.AssertError("whoami", "consent_required").ConnectURL)
		f.Issuer.InvalidateAccessTokens()
		agent.AssertAccount(user)
		agent.Close()
	}
	first.Stop()
	if paths := collector.Spans().ListPaths(); !slices.Contains(paths, "handler > tools/call whoami > refresh") {
		t.Errorf("no span of a refresh was exported: %q", paths)
	}
	second := f.Start()
	for _, user := range users {
		second.NewAgent(user).AssertAccount(user)
	}
}
