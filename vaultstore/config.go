package vaultstore

import (
	"cmp"
	"net/url"
	"regexp"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/validation"
)

// DefaultMount is the KV v2 mount used when none is named.
const DefaultMount = "mcp-sidecar"

// The range of Config.Timeout.
const (
	minTimeout = time.Second
	maxTimeout = time.Minute
)

// Config holds the location of the rows and the login method. Vault's own environment
// variables, such as VAULT_CACERT and VAULT_NAMESPACE, apply to unset fields.
type Config struct {
	Address string `json:"address"`
	// Prefix holds every row. One prefix is one agent and its users.
	Prefix string `json:"prefix"`
	// Mount is a KV v2 mount. The default is DefaultMount.
	Mount     string `json:"mount,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	// CAFile holds the only roots that Vault's certificate is checked against.
	CAFile string `json:"ca_file,omitempty"`
	Auth   Auth   `json:"auth,omitzero"`
	// Timeout bounds a read, as in "10s". A write or a login has twice as long. The default is 5s.
	Timeout string `json:"timeout,omitempty"`
}

// A Method is a Vault auth method.
type Method string

// The login methods.
const (
	EnvToken   Method = "" // VAULT_TOKEN
	TokenFile  Method = "token_file"
	AppRole    Method = "approle"
	Kubernetes Method = "kubernetes"
	JWT        Method = "jwt"
)

// Auth holds the settings for logging in.
type Auth struct {
	Method Method `json:"method,omitempty"`
	// Role is the Kubernetes or JWT role, or the AppRole's role id.
	Role string `json:"role,omitempty"`
	// File holds the token, the secret id or the JWT. It is read
	// at each login, so it may be rotated.
	File string `json:"file,omitempty"`
	// Mount is where the auth method is mounted. The default is the method's name.
	Mount string `json:"mount,omitempty"`
}

// Vault cleans paths, so a dot segment could leave the prefix; * and + are globs in a policy.
var pathPattern = regexp.MustCompile(`^[\w-][\w.-]*(/[\w-][\w.-]*)*$`)

// Validate adds each invalid setting of c to problems.
func (c Config) Validate(problems validation.Collector) {
	c.validateAddress(problems)
	c.validatePaths(problems)
	c.Auth.validate(problems)
	timeout := c.GetTimeout()
	problems.AddIf(timeout < minTimeout || timeout > maxTimeout, "timeout", "%q must be a duration from 1s to 1m, such as 10s", c.Timeout)
}

// GetTimeout returns the value for [grantbroker.Broker.SetStoreTimeout], or zero if Timeout is not a duration.
func (c Config) GetTimeout() time.Duration {
	if c.Timeout == "" {
		return grantbroker.DefaultStoreTimeout
	}
	timeout, _ := time.ParseDuration(c.Timeout) // Validate reports the error
	return timeout
}

func (c Config) validateAddress(problems validation.Collector) {
	address, err := url.Parse(c.Address)
	problems.AddIf(err != nil || address.User != nil || address.Scheme != "unix" && (address.Scheme != "http" && address.Scheme != "https" || address.Host == ""),
		"address", "must be a URL with no password, such as https://vault.example.com:8200")
}

func (c Config) validatePaths(problems validation.Collector) {
	problems.AddIf(c.Prefix == "", "prefix", "is required: add `prefix <name>`, one for each agent and its users")
	for _, p := range []struct{ setting, path string }{{"prefix", c.Prefix}, {"mount", c.Mount}, {"auth_mount", c.Auth.Mount}} {
		problems.AddIf(p.path != "" && !pathPattern.MatchString(p.path), p.setting, "%q must be names of letters, digits, -, _ and . with single slashes between", p.path)
	}
}

// createsToken reports whether each login creates a token in Vault.
func (a Auth) createsToken() bool { return a.Method != EnvToken && a.Method != TokenFile }

func (a Auth) validate(problems validation.Collector) {
	switch a.Method {
	case EnvToken:
		problems.AddIf(a != Auth{}, "auth", "name the method: jwt, kubernetes, approle or token_file")
	case TokenFile:
		problems.AddIf(a.File == "", "auth", "write `auth token_file <path>`")
	case AppRole:
		problems.AddIf(a.Role == "" || a.File == "", "auth", "write `auth approle <role_id> <secret_id_file>`")
	case Kubernetes:
		problems.AddIf(a.Role == "", "auth", "write `auth kubernetes <role> [<jwt_file>]`")
	case JWT:
		problems.AddIf(a.Role == "" || a.File == "", "auth", "write `auth jwt <role> <file>`")
	default:
		problems.AddIf(true, "auth", "%q must be jwt, kubernetes, approle or token_file; with no `auth`, VAULT_TOKEN is used", a.Method)
	}
}

// buildPath returns the API path of key under one of the engine's endpoints.
func (c Config) buildPath(endpoint, key string) string {
	return c.getMount() + "/" + endpoint + "/" + c.Prefix + "/" + key
}

func (c Config) getMount() string { return cmp.Or(c.Mount, DefaultMount) }
