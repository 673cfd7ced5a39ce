package discovery

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/config"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

const (
	// defaultTTL applies where no document gives a shorter one.
	defaultTTL = time.Hour
	// maxCheckedIssuers bounds the reads that look for an existing registration.
	maxCheckedIssuers = 8
)

// SendProbe sends the server a request that has no effect. authorize may be nil.
func (r *Resolver) SendProbe(ctx context.Context, authorize func(*http.Request) error) (oauth.ProbeResult, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	probe, err := r.deps.HTTPClient.SendProbe(ctx, r.cfg.ParsedURL, authorize)
	if err == nil {
		return probe, nil
	}
	classified := errcode.FromOAuth(errcode.StepDiscovery, err, "")
	if classified.Reason == errcode.IssuerUnavailable {
		classified.Reason = errcode.UpstreamUnavailable
	}
	return probe, classified
}

// fetchRow fetches the metadata. challenge is nil if the server has not required a token.
// previous is the row that the result will replace, and may be empty.
func (r *Resolver) fetchRow(ctx context.Context, challenge *oauth.Challenge, previous *record.Discovery) (*record.Discovery, error) {
	row := &record.Discovery{ChallengeScopes: previous.ChallengeScopes, OnlyDPoP: previous.OnlyDPoP, ProtocolVersion: previous.ProtocolVersion}
	metadataURL := previous.ResourceMetadataURL
	if challenge != nil {
		metadataURL, row.OnlyDPoP = cmp.Or(challenge.ResourceMetadata, metadataURL), challenge.IsDPoPOnly()
		if previous.Issuer == "" {
			row.ChallengeScopes = challenge.Scopes
		}
	}

	ttl := defaultTTL
	resource, resourceErr := r.deps.HTTPClient.FetchResourceMetadata(ctx, r.cfg.ParsedURL, metadataURL)
	switch {
	case resourceErr == nil:
		row.ResourceMetadata, row.ResourceMetadataURL, ttl = &resource.Document, resource.URL, resource.TTL
		if resource.IsFallback && resource.URL != previous.ResourceMetadataURL && changesAudience(previous, row) {
			return nil, errcode.NewIssuerUnavailable(errcode.StepDiscovery, "the server's metadata is gone from "+oauth.RedactURL(metadataURL)+
				", and "+oauth.RedactURL(resource.URL)+" is about another resource or issuer", 0)
		}
		if _, err := r.selectResource(row); err != nil {
			return nil, err
		}
	case !isNotFound(resourceErr):
		return nil, errcode.FromOAuth(errcode.StepDiscovery, resourceErr, "")
	case previous.ResourceMetadata != nil: // a fallback could name another issuer, and hide every grant
		return nil, errcode.NewIssuerUnavailable(errcode.StepDiscovery, resourceErr.Error(), 0)
	case challenge == nil && previous.Issuer == "" && r.cfg.Issuer == "" && !r.cfg.RequireConsent:
		return nil, ErrOpenServer
	}

	candidates, err := r.listIssuerCandidates(ctx, row, previous.Issuer)
	if err != nil {
		return nil, err
	}
	row.Issuer = candidates[len(candidates)-1]
	if r.cfg.TokenEndpoint == "" {
		var issuer oauth.FetchResult[oauth.IssuerMetadata]
		row.Issuer, issuer, err = r.fetchIssuerMetadata(ctx, row, candidates, previous)
		switch {
		case err == nil:
			row.IssuerMetadata, ttl = &issuer.Document, min(ttl, issuer.TTL)
		case !isNotFound(err):
			return nil, errcode.FromOAuth(errcode.StepDiscovery, err, "")
		case hasIssuerMetadata(previous, row.Issuer): // so this is a firewall or a transient error
			return nil, errcode.NewIssuerUnavailable(errcode.StepDiscovery, err.Error(), 0)
		case row.ResourceMetadata == nil && r.cfg.Issuer == "" && !r.cfg.GuessEndpoints:
			return nil, errcode.New(errcode.Misconfigured, errcode.StepDiscovery,
				"the server publishes no metadata (%v); set `issuer`, or `guess_endpoints` for a server of revision 2025-03-26", resourceErr)
		case !r.cfg.GuessEndpoints:
			return nil, errcode.FromOAuth(errcode.StepDiscovery, err, "set `issuer`, `authorization_endpoint` and `token_endpoint`")
		}
	}
	row.RenewAt = time.Now().Add(ttl)
	return row, nil
}

func isNotFound(err error) bool { return oauth.AsError(err).Kind == oauth.KindNotFound }

func hasIssuerMetadata(row *record.Discovery, issuer string) bool {
	return row.IssuerMetadata != nil && oauth.IsSameURL(row.Issuer, issuer)
}

func findURL(urls []string, target string) int {
	return slices.IndexFunc(urls, func(candidate string) bool { return oauth.IsSameURL(candidate, target) })
}

// changesAudience reports whether next would hide the grants made under previous. Only the
// document that the server names may do that, never a fallback after one URL has failed.
func changesAudience(previous, next *record.Discovery) bool {
	if previous.ResourceMetadata == nil || next.ResourceMetadata == nil {
		return false
	}
	return !oauth.IsSameURL(next.ResourceMetadata.Resource, previous.ResourceMetadata.Resource) ||
		len(previous.ListIssuers()) > 0 && findURL(next.ListIssuers(), previous.Issuer) < 0
}

// listIssuerCandidates returns the configured issuer, else currentIssuer, else one that has a
// registration, else the first. So a change in the order of issuers loses no grant.
//
// A server that names no issuer is its own (revision 2025-03-26), at its path or a parent's.
// Only then are there several candidates, the most specific first.
func (r *Resolver) listIssuerCandidates(ctx context.Context, row *record.Discovery, currentIssuer string) ([]string, error) {
	issuers := row.ListIssuers()
	isListed := len(issuers) > 0
	if !isListed && r.cfg.Issuer != "" {
		return []string{r.cfg.Issuer}, nil
	}
	if !isListed {
		issuers = oauth.ListAncestors(r.cfg.ParsedURL)
	}
	if index := findURL(issuers, cmp.Or(r.cfg.Issuer, currentIssuer)); index >= 0 {
		return issuers[index : index+1], nil
	}
	if r.cfg.Issuer != "" {
		return nil, errcode.New(errcode.Misconfigured, errcode.StepDiscovery, "`issuer` is %s, but the server names %s",
			oauth.Quote(r.cfg.Issuer), oauth.Quote(strings.Join(issuers, " and ")))
	}
	for _, issuer := range issuers[:min(len(issuers), maxCheckedIssuers)] {
		var stored record.Registration
		if err := r.deps.Rows.Get(ctx, record.GetRegistrationKey(issuer, r.cfg.RedirectURI), &stored); err != nil {
			return nil, err
		}
		if stored.Client.ID != "" {
			return []string{issuer}, nil
		}
	}
	if isListed {
		return issuers[:1], nil
	}
	return issuers, nil
}

// fetchIssuerMetadata returns the first of candidates that has metadata, or else the last of
// them. For an issuer with a path, the documents at its root are tried last.
func (r *Resolver) fetchIssuerMetadata(ctx context.Context, row *record.Discovery, candidates []string, previous *record.Discovery) (issuer string, fetched oauth.FetchResult[oauth.IssuerMetadata], err error) {
	checkName := func(name string) error { return r.checkIssuerName(row, issuer, name) }
	var firstRejection error
	for _, issuer = range candidates {
		fetched, err = r.deps.HTTPClient.FetchIssuerMetadata(ctx, issuer, checkName)
		if err == nil || oauth.IsTransient(err) {
			return issuer, fetched, err
		}
		if firstRejection == nil && !isNotFound(err) {
			firstRejection = err
		}
	}
	issuerURL, ok := config.ParseHTTPURL(issuer)
	if firstRejection != nil || !ok || strings.Trim(issuerURL.Path, "/") == "" {
		return issuer, fetched, cmp.Or(firstRejection, err)
	}
	root, rootErr := r.deps.HTTPClient.FetchIssuerMetadata(ctx, oauth.GetOrigin(issuerURL), checkName)
	// A root document about another issuer must not override guess_endpoints, or the last valid copy.
	if rootErr != nil && (r.cfg.GuessEndpoints || hasIssuerMetadata(previous, issuer) || isNotFound(rootErr)) {
		return issuer, fetched, err
	}
	return issuer, root, rootErr
}
