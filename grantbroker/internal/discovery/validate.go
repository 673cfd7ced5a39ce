package discovery

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

func newMisconfiguredError(format string, args ...any) error {
	return errcode.New(errcode.Misconfigured, errcode.StepDiscovery, format, args...)
}

// validateRow applies the upstream's settings and checks to what was published.
func (r *Resolver) validateRow(row *record.Discovery) (*Result, error) {
	cfg := r.cfg
	resource, err := r.selectResource(row)
	if err != nil {
		return nil, err
	}
	var metadata oauth.IssuerMetadata
	switch {
	case cfg.TokenEndpoint != "":
		metadata = oauth.IssuerMetadata{Issuer: cmp.Or(cfg.MetadataIssuer, cfg.Issuer),
			AuthorizationEndpoint: cfg.AuthorizationEndpoint, TokenEndpoint: cfg.TokenEndpoint}
	case row.IssuerMetadata != nil:
		metadata = *row.IssuerMetadata
		if err := cmp.Or(r.checkIssuerName(row, row.Issuer, metadata.Issuer), r.checkPKCE(row)); err != nil {
			return nil, newMisconfiguredError("%v", err)
		}
	case cfg.GuessEndpoints:
		baseURL := strings.TrimSuffix(row.Issuer, "/")
		metadata = oauth.IssuerMetadata{Issuer: row.Issuer,
			AuthorizationEndpoint: baseURL + "/authorize", TokenEndpoint: baseURL + "/token", RegistrationEndpoint: baseURL + "/register"}
	default:
		return nil, newMisconfiguredError("the endpoints of the issuer %s are not known", oauth.Quote(row.Issuer))
	}
	metadata.RevocationEndpoint = cmp.Or(cfg.RevocationEndpoint, metadata.RevocationEndpoint)
	metadata.RegistrationEndpoint = cmp.Or(cfg.RegistrationEndpoint, metadata.RegistrationEndpoint)
	return &Result{Row: row, Issuer: row.Issuer, Resource: resource, Metadata: metadata,
		Audience: record.ComputeAudience(row.Issuer, resource, record.ComputeVariant(cfg))}, nil
}

// selectResource keeps the metadata's own spelling, which some issuers compare exactly.
func (r *Resolver) selectResource(row *record.Discovery) (string, error) {
	cfg := r.cfg
	if row.ResourceMetadata == nil || row.ResourceMetadata.Resource == "" {
		return cmp.Or(cfg.Resource, cfg.ParsedURL.String()), nil
	}
	published := row.ResourceMetadata.Resource
	if oauth.IsSameOrParentURL(published, cfg.URL) || oauth.IsSameURL(published, cfg.Resource) {
		return cmp.Or(cfg.Resource, published), nil
	}
	difference := ""
	if oauth.RedactURL(oauth.CanonicalizeURL(published)) == oauth.RedactURL(cfg.CanonicalURL) {
		difference = " (the queries differ)"
	}
	return "", newMisconfiguredError("the server at %s says that it is the resource %s%s; if its tokens belong there, pin that with `resource`",
		oauth.RedactURL(cfg.URL), oauth.Quote(published), difference)
}

// checkIssuerName applies RFC 8414 section 3.3 to the name in the metadata of issuer.
func (r *Resolver) checkIssuerName(row *record.Discovery, issuer, name string) error {
	isListed := len(row.ListIssuers()) > 0
	switch {
	case oauth.IsSameIssuer(name, issuer), name != "" && name == r.cfg.MetadataIssuer:
		return nil
	case !isListed && r.cfg.Issuer != "" && oauth.IsSameURL(issuer, name): // the operator's spelling
		return nil
	case !isListed && r.cfg.Issuer == "" && oauth.IsSameOrParentURL(oauth.GetOrigin(r.cfg.ParsedURL), name): // only an origin is known
		return nil
	}
	return fmt.Errorf("the metadata of the issuer %s names another issuer, %s; if they are the same, pin that with `metadata_issuer`",
		oauth.Quote(issuer), oauth.Quote(name))
}

func (r *Resolver) checkPKCE(row *record.Discovery) error {
	methods := row.IssuerMetadata.ChallengeMethods
	if r.cfg.Grant.IsAutomatic() || r.cfg.AssumePKCE || slices.Contains(methods, "S256") {
		return nil
	}
	return fmt.Errorf("PKCE with S256 is required, and the issuer %s lists %s; if it does enforce S256, set `assume_pkce`",
		oauth.Quote(row.Issuer), oauth.Quote(cmp.Or(strings.Join(methods, " "), "no method")))
}

// CheckEndpoints rejects in advance what the dial guard would reject at connection time. It
// is the only check on the URL that browsers are sent to.
func (r *Resolver) CheckEndpoints(ctx context.Context, result *Result) error {
	const advice = "set `issuer`, `authorization_endpoint` and `token_endpoint`"
	metadata := result.Metadata
	endpoints := []string{metadata.TokenEndpoint}
	if !r.cfg.Grant.IsAutomatic() {
		endpoints = append(endpoints, metadata.AuthorizationEndpoint)
		if bool(metadata.RequiresPush) && metadata.PushEndpoint == "" {
			return newMisconfiguredError("the issuer %s requires pushed authorization requests, and names no pushed_authorization_request_endpoint; "+
				"if it does take plain ones, %s", oauth.Quote(result.Issuer), advice)
		}
		if metadata.RequiresPush {
			endpoints = append(endpoints, metadata.PushEndpoint)
		}
	}
	for _, endpoint := range endpoints {
		endpointURL, err := url.Parse(endpoint)
		if err == nil {
			err = r.deps.Guard.Check(ctx, endpointURL)
		}
		if err != nil {
			return newMisconfiguredError("the issuer %s names the endpoint %s, which is not allowed: %s; if you trust it, %s",
				oauth.Quote(result.Issuer), oauth.RedactURL(endpoint), oauth.Quote(err.Error()), advice)
		}
	}
	return nil
}
