package tests

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/vault/api"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/vaultstore"
)

// runAsVaultAdmin runs a program with the root token, and returns what it printed.
func runAsVaultAdmin(t *testing.T, v *harness.Vault, program string, args ...string) (string, error) {
	t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + t.TempDir(), "GORACE=atexit_sleep_ms=0", "VAULT_ADDR=" + v.Address, "VAULT_TOKEN=" + v.Root.Token()}
	out, err := cmd.CombinedOutput()
	assertNotContains(t, "the output", string(out), v.Root.Token())
	return string(out), err
}

func runVaultSetup(t *testing.T, v *harness.Vault, flags string) (string, error) {
	t.Helper()
	return runAsVaultAdmin(t, v, harness.BuildBinary(t), strings.Fields("vault setup "+flags)...)
}

func newVaultWithKubernetesAuth(t *testing.T) *harness.Vault {
	t.Helper()
	v := harness.NewDedicatedVault(t)
	if err := v.Root.Sys().EnableAuthWithOptions("kubernetes", &api.EnableAuthOptions{Type: "kubernetes"}); err != nil {
		t.Fatal(err)
	}
	return v
}

func TestVaultSetup(t *testing.T) {
	t.Parallel()
	v := newVaultWithKubernetesAuth(t)
	setup := func(t *testing.T, flags string) string {
		t.Helper()
		out, err := runVaultSetup(t, v, flags)
		if err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		return out
	}
	report := func(mount, prefix, result string) string {
		return fmt.Sprintf("mount %s: %[3]s\npolicy %[1]s-%[2]s: %[3]s\nrole auth/kubernetes/role/%[2]s: %[3]s\n", mount, prefix, result)
	}

	const flags = "--mount grants --prefix one --service-account agents/one"
	assertEqual(t, "the first run", setup(t, flags), report("grants", "one", "created"))
	assertEqual(t, "the second run", setup(t, flags), report("grants", "one", "unchanged"))

	t.Run("a Caddyfile replaces the flags", func(t *testing.T) {
		config := harness.WriteFile(t, "Caddyfile", fmt.Sprintf(
			"{\nmcp_sidecar {\nvault %s {\nmount grants\nprefix one\nauth kubernetes one\n}\nupstream notes http://127.0.0.1:1/mcp\n}\n}\n", v.Address))
		assertContains(t, "the report", setup(t, "--config "+config+" --service-account agents/one"), report("grants", "one", "unchanged"))
	})

	t.Run("the policy is the one that every other test runs under", func(t *testing.T) {
		assertEqual(t, "the policy", harness.Must(v.Root.Sys().GetPolicy("grants-one"))(t),
			harness.Must(v.Root.Sys().GetPolicy(v.CreatePolicy(t, "grants", "one")))(t))
	})

	t.Run("a changed role is reported", func(t *testing.T) {
		assertContains(t, "the report", setup(t, "--mount grants --prefix one --service-account staging/one"),
			"updated; it had bound_service_account_namespaces=agents\n")
		role := harness.Must(v.Root.Logical().Read("auth/kubernetes/role/one"))(t).Data
		assertEqual(t, "the role", fmt.Sprint(role["bound_service_account_namespaces"], role["bound_service_account_names"], role["audience"], role["token_policies"]),
			"[staging] [one]mcp-sidecar[grants-one]")
	})

	t.Run("the printed commands do the same", func(t *testing.T) {
		const flags = "--mount printed --prefix two --service-account agents/two"
		script := setup(t, flags+" --print")
		assertEqual(t, "the policy after printing", harness.Must(v.Root.Sys().GetPolicy("printed-two"))(t), "")
		for range 2 {
			if out, err := runAsVaultAdmin(t, v, "sh", "-c", script); err != nil {
				t.Fatalf("%v: %s", err, out)
			}
		}
		assertEqual(t, "a run after them", setup(t, flags), report("printed", "two", "unchanged"))
	})

	t.Run("invalid flags", func(t *testing.T) {
		if err := v.Root.Sys().Mount("old", &api.MountInput{Type: "kv"}); err != nil {
			t.Fatal(err)
		}
		before := harness.Must(v.Root.Sys().GetPolicy("grants-one"))(t)
		for flags, expectedText := range map[string]string{
			"":                                 "--prefix",
			"--prefix a --config b":            "none of the others can be",
			"--prefix a/*":                     "must be names of letters",
			"--prefix a --mount old":           "no KV v2 mount",
			"--prefix ONE --mount grants":      "made for something else",
			"--prefix a --role a":              "needs --service-account",
			"--prefix a --service-account a/*": "<namespace>/<name>",
			"--prefix a --policy a;b --print":  `the policy "a;b"`,
			"--prefix a --service-account a/a --auth ldap":          "must be kubernetes or jwt",
			"--prefix a --service-account a/a --auth jwt":           "vault auth enable -path=jwt jwt",
			"--prefix a --service-account a/a --role one":           "made for something else",
			"--prefix a --service-account a/a --auth-mount missing": "vault auth enable -path=missing kubernetes",
		} {
			out, err := runVaultSetup(t, v, flags)
			if err == nil {
				t.Errorf("%q was accepted", flags)
			}
			assertContains(t, flags, out, expectedText)
		}
		assertEqual(t, "the other prefix's policy", harness.Must(v.Root.Sys().GetPolicy("grants-one"))(t), before)
	})
}

func TestDocsContainThePolicy(t *testing.T) {
	manual := harness.Must(os.ReadFile(filepath.Join(harness.RepositoryRoot(), "docs", "vault.md")))(t)
	assertContains(t, "docs/vault.md", string(manual), vaultstore.Config{Prefix: "my-agent"}.Policy())
}

func TestPolicyIsLimitedToOnePrefix(t *testing.T) {
	f := newFleet(t)
	f.Start().Connect("alice")
	grant := f.Vault.ListKeys(t, harness.Mount, f.Prefix+"/grants")[0]
	as := func(prefix string) *api.Logical {
		client := harness.Must(f.Vault.Root.Clone())(t)
		client.SetToken(f.Vault.CreateToken(t, harness.Mount, prefix))
		return client.Logical()
	}
	secret := harness.Must(as(f.Prefix).Read(harness.Mount + "/data/" + grant))(t)
	if secret == nil {
		t.Fatal("the prefix's own token finds no grant")
	}

	otherPrefixClient := as(f.Prefix[:len(f.Prefix)-1]) // an unanchored glob would match
	assertDenied := func(description string) func(*api.Secret, error) {
		return func(_ *api.Secret, err error) {
			if reply, ok := errors.AsType[*api.ResponseError](err); !ok || reply.StatusCode != http.StatusForbidden {
				t.Errorf("%s: %v, expected status 403", description, err)
			}
		}
	}
	assertDenied("reading a grant")(otherPrefixClient.Read(harness.Mount + "/data/" + grant))
	assertDenied("writing a grant")(otherPrefixClient.Write(harness.Mount+"/data/"+grant, map[string]any{"data": map[string]string{}}))
	assertDenied("deleting a grant")(otherPrefixClient.Delete(harness.Mount + "/metadata/" + grant))
	assertDenied("destroying a grant")(otherPrefixClient.Write(harness.Mount+"/destroy/"+grant, map[string]any{"versions": []int{1}}))
	assertDenied("listing the users")(otherPrefixClient.List(harness.Mount + "/metadata/" + f.Prefix + "/grants"))
	assertDenied("listing the prefixes")(otherPrefixClient.List(harness.Mount + "/metadata"))
	assertDenied("changing the mount")(otherPrefixClient.Write(harness.Mount+"/config", map[string]any{"max_versions": 0}))
	assertDenied("creating a token")(otherPrefixClient.Write("auth/token/create", nil))
}
