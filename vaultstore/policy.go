package vaultstore

import "fmt"

// Policy returns the Vault policy that lets a store use its prefix, and nothing else.
// A token that has it does not need Vault's default policy.
func (c Config) Policy() string {
	return c.formatPolicyTitle() + fmt.Sprintf(`
path %q { capabilities = ["read"] }
path %q { capabilities = ["create", "read", "update"] }
path %q { capabilities = ["create", "update", "delete", "list"] }
path %q { capabilities = ["update"] }
path "auth/token/lookup-self" { capabilities = ["read"] }
path "auth/token/renew-self" { capabilities = ["update"] }
`, c.getMount()+"/config", c.buildPath("data", "*"), c.buildPath("metadata", "*"), c.buildPath("destroy", "*"))
}

// formatPolicyTitle returns the first line, by which a later setup recognizes a policy that it may replace.
func (c Config) formatPolicyTitle() string {
	return fmt.Sprintf("# MCP Sidecar, for the prefix %q of the mount %q", c.Prefix, c.getMount())
}
