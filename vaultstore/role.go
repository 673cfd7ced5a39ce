package vaultstore

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"github.com/hashicorp/vault/api"
)

const (
	roleTokenTTL  = "3600" // seconds
	policiesField = "token_policies"
)

// A roleField is an argument of `vault write`. The elements of a list are separated by commas.
type roleField struct{ name, value string }

func (f roleField) String() string { return f.name + "=" + f.value }

func (s Setup) getRoleName() string {
	return cmp.Or(s.Auth.Role, strings.ReplaceAll(s.Prefix, "/", "-"))
}
func (s Setup) getAuthMethod() Method { return cmp.Or(s.Auth.Method, Kubernetes) }
func (s Setup) getAuthMount() string  { return cmp.Or(s.Auth.Mount, string(s.getAuthMethod())) }
func (s Setup) getRolePath() string   { return "auth/" + s.getAuthMount() + "/role/" + s.getRoleName() }
func (s Setup) getAudience() string   { return cmp.Or(s.Audience, DefaultAudience) }

// buildRole returns a role that only the service account can log in to.
func (s Setup) buildRole() []roleField {
	namespace, name, _ := strings.Cut(s.ServiceAccount, "/")
	bindings := []roleField{{"bound_service_account_names", name}, {"bound_service_account_namespaces", namespace}, {"audience", s.getAudience()}}
	if s.getAuthMethod() == JWT {
		bindings = []roleField{{"role_type", "jwt"}, {"user_claim", "sub"},
			{"bound_subject", "system:serviceaccount:" + namespace + ":" + name}, {"bound_audiences", s.getAudience()}}
	}
	return append(bindings, roleField{policiesField, s.getPolicyName()}, roleField{"token_no_default_policy", "true"}, roleField{"token_ttl", roleTokenTTL})
}

func (s Setup) formatRoleCommand() string {
	var command strings.Builder
	command.WriteString("vault write " + s.getRolePath())
	for _, field := range s.buildRole() {
		command.WriteString(" \\\n  " + field.String())
	}
	return command.String() + "\n"
}

// A storedRole is a role as Vault returns it.
type storedRole map[string]json.RawMessage

func (r storedRole) getField(name string) roleField {
	var list []string
	if err := json.Unmarshal(r[name], &list); err == nil {
		return roleField{name, strings.Join(list, ",")}
	}
	return roleField{name, strings.Trim(string(r[name]), `"`)}
}

// listDifferences returns the fields of r that differ from expected.
func (r storedRole) listDifferences(expected []roleField) (differences []string) {
	for _, field := range expected {
		if stored := r.getField(field.name); stored != field {
			differences = append(differences, stored.String())
		}
	}
	return differences
}

func (s Setup) applyRole(ctx context.Context, client *api.Client) (string, error) {
	old, err := readData[storedRole](ctx, client, s.getRolePath(), nil)
	if _, missing := matchVaultError(err, http.StatusNotFound); missing {
		return "", fmt.Errorf("Vault has no auth method at %s: enable it with `vault auth enable -path=%[1]s %s`, and write auth/%[1]s/config", s.getAuthMount(), s.getAuthMethod()) //nolint:staticcheck // Vault is a proper noun.
	}
	if err != nil {
		return "", err
	}
	result := "created"
	if old != nil {
		if policies := old.getField(policiesField).value; policies != s.getPolicyName() {
			return "", fmt.Errorf("it has the policies %q, so it was made for something else; choose another name", policies)
		}
		differences := old.listDifferences(s.buildRole())
		if len(differences) == 0 {
			return "unchanged", nil
		}
		result = "updated; it had " + strings.Join(differences, " ")
	}
	body := map[string]any{}
	for _, field := range s.buildRole() {
		body[field.name] = field.value
	}
	_, err = client.Logical().WriteWithContext(ctx, s.getRolePath(), body)
	return result, err
}
