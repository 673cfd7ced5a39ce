package vaultstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"

	"github.com/hashicorp/vault/api"

	"github.com/mcpsidecar/mcp-sidecar/internal/background"
	"github.com/mcpsidecar/mcp-sidecar/internal/validation"
)

// DefaultAudience is the audience of the service account's JWT. It is not "vault",
// which the agent's container may be given for secrets of its own.
const DefaultAudience = "mcp-sidecar"

const (
	mountPollInterval = 50 * time.Millisecond
	mountReadyTimeout = 10 * time.Second
)

// A Setup is what an administrator creates in Vault for one prefix: the mount, the
// policy and, if a service account is named, its role.
type Setup struct {
	// Config's Auth names the role, which defaults to the prefix, its auth mount, and its
	// method: Kubernetes, the default, or JWT.
	Config
	// PolicyName defaults to <mount>-<prefix>.
	PolicyName string
	// ServiceAccount is <namespace>/<name>.
	ServiceAccount string
	// Audience defaults to DefaultAudience.
	Audience string
}

var (
	serviceAccountPattern = regexp.MustCompile(`^[a-z0-9][a-z0-9-]*/[a-z0-9][a-z0-9.-]*$`)
	namePattern           = regexp.MustCompile(`^\w[\w.-]*$`)
	audiencePattern       = regexp.MustCompile(`^\w[\w.:/-]*$`)
)

// validateNames adds a problem for each name that a shell would need quoted, or that is
// not a literal path in Vault.
func (s Setup) validateNames(problems validation.Collector) {
	s.validatePaths(problems)
	if len(problems.Problems()) > 0 {
		return // the default names derive from the paths, and would repeat their problems
	}
	checkSyntax := func(setting, value string, pattern *regexp.Regexp, expected string) {
		problems.AddIf(!pattern.MatchString(value), fmt.Sprintf("the %s %q", setting, value), "must be %s", expected)
	}
	checkSyntax("policy", s.getPolicyName(), namePattern, "letters, digits, -, _ and .")
	if s.Namespace != "" {
		checkSyntax("namespace", strings.TrimSuffix(s.Namespace, "/"), pathPattern, "names with single slashes between")
	}
	if s.ServiceAccount != "" {
		checkSyntax("service account", s.ServiceAccount, serviceAccountPattern, "<namespace>/<name>")
		problems.AddIf(s.getAuthMethod() != Kubernetes && s.getAuthMethod() != JWT, fmt.Sprintf("the auth method %q", s.Auth.Method), "must be kubernetes or jwt")
		checkSyntax("role", s.getRoleName(), namePattern, "letters, digits, -, _ and .")
		checkSyntax("audience", s.getAudience(), audiencePattern, "a word or a URL")
	}
}

// getPolicyName returns the name in lower case, as Vault stores it.
func (s Setup) getPolicyName() string {
	return strings.ToLower(cmp.Or(s.PolicyName, strings.ReplaceAll(s.getMount()+"/"+s.Prefix, "/", "-")))
}

// Script returns the setup as `vault` commands for a POSIX shell. It sends no request.
func (s Setup) Script() (string, error) {
	problems := validation.NewCollector()
	s.validateNames(problems)
	if err := problems.Err(); err != nil {
		return "", err
	}
	script := "set -e\n"
	if s.Namespace != "" {
		script += "export VAULT_NAMESPACE=" + s.Namespace + "\n"
	}
	script += fmt.Sprintf("vault read sys/mounts/%s >/dev/null 2>&1 || vault secrets enable -path=%[1]s kv-v2\n", s.getMount())
	script += fmt.Sprintf("vault policy write %s - <<'EOF'\n%sEOF\n", s.getPolicyName(), s.Policy())
	if s.ServiceAccount != "" {
		script += s.formatRoleCommand()
	}
	return script, nil
}

// Apply creates what is missing, as the administrator in VAULT_TOKEN, and reports each
// resource on a line. It replaces no policy or role that was made for something else.
func (s Setup) Apply(ctx context.Context, report io.Writer) error {
	problems := validation.NewCollector()
	s.validateAddress(problems)
	s.validateNames(problems)
	if err := problems.Err(); err != nil {
		return err
	}
	client, err := newClient(s.Config, func(error) {}) // the command ends before a file is rotated
	if err != nil {
		return err
	}
	if client.Token() == "" {
		return errors.New("VAULT_TOKEN is not set: after `vault login`, run `export VAULT_TOKEN=$(vault print token)`")
	}
	type resource struct {
		name  string
		apply func(context.Context, *api.Client) (result string, err error)
	}
	resources := []resource{{"mount " + s.getMount(), s.applyMount}, {"policy " + s.getPolicyName(), s.applyPolicy}}
	if s.ServiceAccount != "" {
		resources = append(resources, resource{"role " + s.getRolePath(), s.applyRole})
	}
	for _, resource := range resources {
		result, err := resource.apply(ctx, client)
		if err != nil {
			return fmt.Errorf("%s: %w", resource.name, sanitizeVaultError(err))
		}
		fmt.Fprintf(report, "%s: %s\n", resource.name, result)
	}
	return nil
}

func (s Setup) applyMount(ctx context.Context, client *api.Client) (string, error) {
	mounts, err := client.Sys().ListMountsWithContext(ctx)
	if err != nil {
		return "", err
	}
	if mounts[s.getMount()+"/"] != nil {
		_, err := checkMount(ctx, client, s.getMount())
		return "unchanged", err
	}
	if err := client.Sys().MountWithContext(ctx, s.getMount(), &api.MountInput{Type: "kv-v2"}); err != nil {
		return "", err
	}
	// A new mount rejects requests while it upgrades its storage format.
	retryCtx, cancel := context.WithTimeout(ctx, mountReadyTimeout)
	defer cancel()
	background.Retry(retryCtx, background.RetryPolicy{InitialDelay: mountPollInterval, MaxDelay: mountPollInterval}, func() bool {
		_, err = checkMount(ctx, client, s.getMount())
		return err == nil
	})
	return "created", err
}

func (s Setup) applyPolicy(ctx context.Context, client *api.Client) (string, error) {
	old, err := client.Sys().GetPolicyWithContext(ctx, s.getPolicyName())
	result := "updated"
	switch {
	case err != nil, old == s.Policy():
		return "unchanged", err
	case old == "":
		result = "created"
	case !strings.HasPrefix(old, s.formatPolicyTitle()):
		return "", errors.New("it was made for something else, whose holders would gain this prefix; choose another name")
	}
	return result, client.Sys().PutPolicyWithContext(ctx, s.getPolicyName(), s.Policy())
}
