package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/hashicorp/vault/api"
	"github.com/spf13/cobra"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/vaultstore"
)

func init() {
	registerCommand("vault", "setup", "Prepares Vault for the sidecar", "", defineCommandGroup(newVaultSetupCommand()))
}

func newVaultSetupCommand() *cobra.Command {
	var (
		setup      vaultstore.Setup
		configPath string
		printOnly  bool
	)
	cmd := &cobra.Command{
		Use:   "setup --prefix <name>|--config <path> [--service-account <namespace>/<name>] [--print]",
		Short: "Creates the mount, the policy for one prefix and a service account's role",
		Long: `Creates the KV v2 mount, a policy that reaches one prefix and nothing else and, with
--service-account, the Kubernetes or JWT role that has that policy. It acts as the
administrator in VAULT_TOKEN. Running it again changes nothing.

It leaves the settings of an existing mount alone, and replaces no policy or role that
was made for something else.`,
		Example: `  sidecar vault setup --prefix my-agent --service-account agents/my-agent
  sidecar vault setup --config Caddyfile --service-account agents/my-agent --print`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			for _, name := range []string{"role", "auth", "auth-mount", "audience"} {
				if cmd.Flags().Changed(name) && setup.ServiceAccount == "" {
					return fmt.Errorf("--%s is for the role, which needs --service-account", name)
				}
			}
			if configPath != "" {
				var err error
				setup.Config, err = loadVaultConfig(configPath)
				if err != nil {
					return err
				}
			}
			if setup.Prefix == "" {
				return errors.New("name the prefix with --prefix, or a Caddyfile with --config")
			}
			if printOnly {
				script, err := setup.Script()
				fmt.Fprint(cmd.OutOrStdout(), script)
				return err
			}
			setup.Address = cmp.Or(setup.Address, os.Getenv(api.EnvVaultAddress))
			if setup.Address == "" {
				return errors.New("set Vault's URL with --address or VAULT_ADDR")
			}
			return setup.Apply(cmd.Context(), cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&setup.Prefix, "prefix", "", "the prefix: one agent and its users")
	flags.StringVar(&setup.Mount, "mount", vaultstore.DefaultMount, "the KV v2 mount")
	flags.StringVar(&setup.PolicyName, "policy", "", "the policy's name (default <mount>-<prefix>)")
	flags.StringVar(&setup.ServiceAccount, "service-account", "", "the pods' service account, as <namespace>/<name>")
	flags.StringVar(&setup.Auth.Role, "role", "", "the role's name (default <prefix>)")
	flags.StringVar((*string)(&setup.Auth.Method), "auth", string(vaultstore.Kubernetes), "the role's auth method: kubernetes or jwt")
	flags.StringVar(&setup.Auth.Mount, "auth-mount", "", "where the auth method is enabled (default <auth>)")
	flags.StringVar(&setup.Audience, "audience", vaultstore.DefaultAudience, "the audience that the service account's JWT must have")
	flags.StringVar(&setup.Address, "address", "", "Vault's URL (default $VAULT_ADDR)")
	flags.StringVar(&setup.Namespace, "namespace", "", "the Vault namespace (default $VAULT_NAMESPACE)")
	flags.StringVar(&setup.CAFile, "ca-file", "", "the root CAs for Vault's certificate (default $VAULT_CACERT)")
	flags.BoolVar(&printOnly, "print", false, "print the same as vault commands, and change nothing")
	flags.StringVarP(&configPath, "config", "c", "", "a Caddyfile, whose vault block replaces the flags that it covers")
	for _, name := range []string{"prefix", "mount", "role", "auth", "auth-mount", "address", "namespace", "ca-file"} {
		cmd.MarkFlagsMutuallyExclusive("config", name)
	}
	return cmd
}

// newVaultBroker returns a broker for a command. The caller closes the store.
func newVaultBroker(cfg vaultstore.Config) (*grantbroker.Broker, *vaultstore.Store, error) {
	store, err := vaultstore.New(cfg)
	if err != nil {
		return nil, nil, err
	}
	broker := grantbroker.New(store, grantbroker.Options{})
	broker.SetStoreTimeout(cfg.GetTimeout())
	return broker, store, nil
}

func loadVaultConfig(path string) (vaultstore.Config, error) {
	cfg, err := loadConfig(path)
	if err != nil {
		return vaultstore.Config{}, err
	}
	if cfg.Vault == nil {
		return vaultstore.Config{}, errors.New(path + " has no `vault` block")
	}
	if cfg.Vault.Auth.Method != vaultstore.Kubernetes && cfg.Vault.Auth.Method != vaultstore.JWT {
		cfg.Vault.Auth = vaultstore.Auth{} // it names no role for a service account
	}
	return *cfg.Vault, nil
}
