package vaultstore

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/hashicorp/vault/api"

	"github.com/mcpsidecar/mcp-sidecar/internal/tracing"
)

// clientTimeoutFactor keeps the timeout of Vault's client above the broker's longest, that of a listing.
const clientTimeoutFactor = 12

// newClient returns a client that repeats only requests that had no effect: the retry of a write
// that was applied would fail as a conflict. reportError receives the errors of rotated files.
func newClient(c Config, reportError func(error)) (*api.Client, error) {
	config := api.DefaultConfig()
	if config.Error != nil {
		return nil, fmt.Errorf("reading Vault's environment variables: %w", config.Error)
	}
	config.Address = strings.TrimSuffix(c.Address, "/")
	config.AgentAddress = ""
	config.MaxRetries = 0
	config.Timeout = max(config.Timeout, clientTimeoutFactor*c.GetTimeout())
	// NewClient sets the dialer for a Unix socket, and needs the default transport for that.
	client, err := api.NewClient(config)
	if err != nil {
		return nil, err
	}
	if c.Namespace != "" {
		client.SetNamespace(c.Namespace)
	}
	base := config.HttpClient.Transport.(*http.Transport)
	base.TLSClientConfig.InsecureSkipVerify = c.skipsVerification() //nolint:gosec // The operator asks for it, and each login warns.
	transport, err := newTransport(base, c.CAFile, reportError)
	if err != nil {
		return nil, err
	}
	config.HttpClient.Transport = statusHandler{tracing.WrapTransport(tracing.PeerVault, transport), config.DisableRedirects}
	return client, nil
}

// A vaultError is an error reply from Vault. Its message is one line.
type vaultError struct {
	status   int
	request  string
	messages []string
}

func (e *vaultError) Error() string {
	return fmt.Sprintf("Vault answered %d to %s: %s", e.status, e.request, strings.Join(strings.Fields(strings.Join(e.messages, "; ")), " "))
}

// containsMessage matches by text, since Vault has no error codes.
func (e *vaultError) containsMessage(text string) bool {
	return slices.ContainsFunc(e.messages, func(reason string) bool { return strings.Contains(reason, text) })
}

// sanitizeVaultError drops the body of a reply that is not Vault's own: a proxy may echo the request and its token.
func sanitizeVaultError(err error) error {
	reply, ok := errors.AsType[*api.ResponseError](err)
	if !ok {
		return err
	}
	r := &vaultError{status: reply.StatusCode, request: reply.HTTPMethod + " " + reply.URL, messages: reply.Errors}
	if reply.RawError {
		r.messages = []string{"the reply is not Vault's"}
	}
	return r
}

// matchVaultError returns the Vault error in err, and whether it has status.
func matchVaultError(err error, status int) (*vaultError, bool) {
	r, ok := errors.AsType[*vaultError](err)
	return r, ok && r.status == status
}
