package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
	"github.com/mcpsidecar/mcp-sidecar/internal/validation"
)

// maxHeaderValueBytes is the size of a header line that most servers accept.
const maxHeaderValueBytes = 8 << 10

// A Header is a request header that the operator configures for a gateway.
type Header struct {
	Name string
	// GetValue returns the value, which is a secret. Requests use its result for one
	// second, and keep the last valid one while it fails.
	GetValue func() (string, error)
}

// ValidateHeaderValue returns an error, which omits value, if a [Header] cannot have value.
func ValidateHeaderValue(value string) error {
	switch {
	case strings.TrimSpace(value) == "":
		return errors.New("the value is empty")
	case len(value) > maxHeaderValueBytes:
		return fmt.Errorf("the value is over the limit of %d bytes", maxHeaderValueBytes)
	case !httpguts.ValidHeaderFieldValue(value):
		return errors.New("the value contains a line break or a control character")
	}
	return nil
}

// reservedHeaders describe one connection or one message, so a fixed value breaks requests.
var reservedHeaders = []string{
	"Connection", "Keep-Alive", "Proxy-Connection", "Proxy-Authenticate", "Proxy-Authorization", "Te", "Trailer", "Transfer-Encoding", "Upgrade",
	"Host", "Expect", "Content-Length", "Content-Type", "Content-Encoding", "Accept", "Accept-Encoding", "Range",
	"Idempotency-Key", "X-Idempotency-Key", "Dpop",
	"Mcp-Session-Id", "Mcp-Protocol-Version", "Mcp-Method", "Mcp-Name", "Last-Event-Id",
}

// validateHeaders checks the names in Headers and IssuerHeaders.
func (c Upstream) validateHeaders(problems validation.Collector) {
	credentialHeader := http.CanonicalHeaderKey(cmp.Or(c.KeyHeader, "Authorization"))
	validateHeaderNames(problems, "header", c.Headers, credentialHeader, fmt.Sprintf("carries the credential of `grant %s`", c.Grant))

	if len(c.IssuerHeaders) > 0 && c.Issuer == "" {
		problems.Add(validation.Problem{Setting: "issuer_header", Fix: "add the `issuer` that may receive it", Argument: c.IssuerHeaders[0].Name})
	}
	clientHeader := "Authorization"
	if slices.Contains([]oauth.Method{oauth.MethodPost, oauth.MethodNone, oauth.MethodPrivateKeyJWT, oauth.MethodEndpointJWT}, c.GetClientMethod()) {
		clientHeader = ""
	}
	validateHeaderNames(problems, "issuer_header", c.IssuerHeaders, clientHeader, "carries the client's credentials, unless `client_auth` names a method other than Basic")
}

// validateHeaderNames checks one setting's headers. credentialUse says why credentialHeader is refused.
func validateHeaderNames(problems validation.Collector, setting string, headers []Header, credentialHeader, credentialUse string) {
	seen := map[string]bool{}
	for _, header := range headers {
		name, fix := http.CanonicalHeaderKey(header.Name), ""
		switch {
		case !httpguts.ValidHeaderFieldName(name):
			// An invalid name may be "Name: value", so the message omits it.
			fix = fmt.Sprintf("the name is not a valid header name; write `%s <name> <value>`, with no colon", setting)
		case slices.Contains(reservedHeaders, name), strings.HasPrefix(name, "Mcp-Param-"):
			fix = fmt.Sprintf("%q is set for each request or connection and cannot be configured", header.Name)
		case name == credentialHeader:
			fix = fmt.Sprintf("%q %s", header.Name, credentialUse)
		case seen[name]:
			fix = fmt.Sprintf("%q is set twice; keep one", header.Name)
		case header.GetValue == nil:
			fix = fmt.Sprintf("%q has no value", header.Name)
		}
		seen[name] = true
		if fix != "" {
			problems.Add(validation.Problem{Setting: setting, Fix: fix, Argument: header.Name})
		}
	}
}
