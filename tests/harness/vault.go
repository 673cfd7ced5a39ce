package harness

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/vault/api"

	"github.com/mcpsidecar/mcp-sidecar/vaultstore"
)

// Mount is the KV v2 mount that a sidecar uses by default.
const Mount = "mcp-sidecar"

// A Vault is a real server, with Mount at Vault's default settings.
type Vault struct {
	*Process
	Address string
	// Root is a client with the root token.
	Root *api.Client
}

var (
	sharedVault     *Vault
	sharedVaultErr  error
	sharedVaultOnce sync.Once
)

// SharedVault returns the dev server of this test package. Tests are isolated by prefix.
func SharedVault(t testing.TB) *Vault {
	t.Helper()
	program := RequireTool(t, "vault")
	sharedVaultOnce.Do(func() { sharedVault, sharedVaultErr = startDevVault(program) })
	return Must(sharedVault, sharedVaultErr)(t)
}

// NewDedicatedVault starts a dev server that the test may seal or stop.
func NewDedicatedVault(t testing.TB) *Vault {
	t.Helper()
	v := Must(startDevVault(RequireTool(t, "vault")))(t)
	t.Cleanup(v.Stop)
	return v
}

func startDevVault(program string) (*Vault, error) {
	const rootToken = "SECRET-root"
	address, err := ReserveAddress()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(program, "server", "-dev", "-dev-no-store-token", "-dev-root-token-id="+rootToken, "-dev-listen-address="+address)
	v := &Vault{Address: "http://" + address}
	v.Process, err = StartProcess(cmd)
	if err != nil {
		return nil, err
	}
	err = v.WaitForOutputCount("Development mode should NOT be used", 1)
	if err == nil {
		v.Root, err = api.NewClient(&api.Config{Address: v.Address, MaxRetries: 5})
	}
	if err == nil {
		v.Root.SetToken(rootToken)
		err = v.AddMount(Mount)
	}
	if err != nil {
		v.Stop()
		return nil, err
	}
	return v, nil
}

// AddMount enables a KV v2 engine, and waits until it responds.
func (v *Vault) AddMount(path string) error {
	if err := v.Root.Sys().Mount(path, &api.MountInput{Type: "kv-v2"}); err != nil {
		return err
	}
	// A new mount rejects requests while it upgrades itself.
	for deadline := time.Now().Add(WaitTimeout); ; <-time.After(10 * time.Millisecond) {
		_, err := v.Root.Logical().Read(path + "/config")
		if err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// CreatePolicy writes the policy that `sidecar vault setup` would, and returns its name.
func (v *Vault) CreatePolicy(t testing.TB, mount, prefix string) string {
	t.Helper()
	name := strings.ToLower(rand.Text())
	if err := v.Root.Sys().PutPolicy(name, vaultstore.Config{Mount: mount, Prefix: prefix}.Policy()); err != nil {
		t.Fatal(err)
	}
	return name
}

// CreateToken returns a token that has that policy and no other.
func (v *Vault) CreateToken(t testing.TB, mount, prefix string) string {
	t.Helper()
	request := &api.TokenCreateRequest{Policies: []string{v.CreatePolicy(t, mount, prefix)}, NoDefaultPolicy: true}
	return Must(v.Root.Auth().Token().Create(request))(t).Auth.ClientToken
}

// Stop kills the server.
func (v *Vault) Stop() { v.Kill() }

// ListKeys returns every key under prefix in mount. Each key includes the prefix.
func (v *Vault) ListKeys(t testing.TB, mount, prefix string) []string {
	t.Helper()
	listing := Must(v.Root.Logical().List(mount + "/metadata/" + prefix))(t)
	if listing == nil {
		return nil
	}
	var keys []string
	for _, name := range listing.Data["keys"].([]any) {
		if sub, isPrefix := strings.CutSuffix(name.(string), "/"); isPrefix {
			keys = append(keys, v.ListKeys(t, mount, prefix+"/"+sub)...)
		} else {
			keys = append(keys, prefix+"/"+sub)
		}
	}
	return keys
}

// DumpRows returns the text of every version of every row under prefix that root can read.
func (v *Vault) DumpRows(t testing.TB, mount, prefix string) string {
	t.Helper()
	var all strings.Builder
	for _, key := range v.ListKeys(t, mount, prefix) {
		metadata := Must(v.Root.Logical().Read(mount + "/metadata/" + key))(t)
		if metadata == nil {
			continue
		}
		for version := range metadata.Data["versions"].(map[string]any) {
			secret := Must(v.Root.Logical().ReadWithData(mount+"/data/"+key, map[string][]string{"version": {version}}))(t)
			if secret != nil && secret.Data["data"] != nil {
				row := Must(base64.StdEncoding.DecodeString(secret.Data["data"].(map[string]any)["row"].(string)))(t)
				fmt.Fprintf(&all, "%s@%s %s\n", key, version, row)
			}
		}
	}
	return all.String()
}

// EditRow rewrites a row of Mount directly in Vault, bypassing the sidecar.
func (v *Vault) EditRow(t testing.TB, key string, edit func(row string) string) {
	t.Helper()
	kv := v.Root.KVv2(Mount)
	row := Must(base64.StdEncoding.DecodeString(Must(kv.Get(t.Context(), key))(t).Data["row"].(string)))(t)
	Must(kv.Put(t.Context(), key, map[string]any{"row": []byte(edit(string(row)))}))(t)
}
