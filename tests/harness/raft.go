package harness

import (
	"fmt"
	"net/netip"
	"os/exec"
	"testing"

	"github.com/hashicorp/vault/api"
)

// A RaftVault keeps its data on disk, so that a test can kill and restart it.
type RaftVault struct {
	*Vault
	t         testing.TB
	config    string
	unsealKey string
}

const raftConfig = `
disable_mlock = true
api_addr      = "http://%[1]s"
cluster_addr  = "http://%[2]s"
listener "tcp" {
  address         = "%[1]s"
  cluster_address = "%[2]s"
  tls_disable     = true
}
storage "raft" {
  path                   = %[3]q
  performance_multiplier = 1
}
`

// NewRaftVault starts a server of one node, initialised and unsealed.
func NewRaftVault(t testing.TB) *RaftVault {
	t.Helper()
	address := netip.MustParseAddrPort(Must(ReserveAddress())(t))
	cluster := netip.AddrPortFrom(address.Addr(), address.Port()+1)
	v := &RaftVault{Vault: &Vault{Address: "http://" + address.String()}, t: t,
		config: WriteFile(t, "vault.hcl", fmt.Sprintf(raftConfig, address, cluster, t.TempDir()))}
	v.Root = Must(api.NewClient(&api.Config{Address: v.Address}))(t)
	v.startProcess()
	t.Cleanup(v.Stop)

	keys := Must(v.Root.Sys().Init(&api.InitRequest{SecretShares: 1, SecretThreshold: 1}))(t)
	v.unsealKey = keys.Keys[0]
	v.Root.SetToken(keys.RootToken)
	v.Unseal()
	if err := v.AddMount(Mount); err != nil {
		t.Fatal(err)
	}
	return v
}

func (v *RaftVault) startProcess() {
	v.t.Helper()
	v.Process = Must(StartProcess(exec.Command(RequireTool(v.t, "vault"), "server", "-config", v.config)))(v.t)
	v.WaitForOutput(v.t, "Vault server started")
}

// Restart starts the server again after Stop, and waits until it serves.
func (v *RaftVault) Restart() {
	v.t.Helper()
	v.startProcess()
	v.Unseal()
}

// Seal makes the server reject all requests until Unseal.
func (v *RaftVault) Seal() {
	v.t.Helper()
	if err := v.Root.Sys().Seal(); err != nil {
		v.t.Fatal(err)
	}
}

// Unseal waits until the server serves again.
func (v *RaftVault) Unseal() {
	v.t.Helper()
	Must(v.Root.Sys().Unseal(v.unsealKey))(v.t)
	WaitUntil(v.t, "Vault's leader election", func() bool {
		_, err := v.Root.Sys().ListMounts()
		return err == nil
	})
}
