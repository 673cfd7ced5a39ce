package consent

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/scopes"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

// A flowFailure is the error of a pushed request, a callback or a code exchange.
type flowFailure struct {
	user  string
	flow  *record.Flow
	step  string
	cause error
	// isFromCallback means that cause came through the browser, and so may be forged.
	isFromCallback bool
	// foundNewMethod means that the issuer accepted another authentication method than flow's.
	foundNewMethod bool
}

// restartOrFail returns a [*RestartError] if a fallback may overcome failure.
func (s *Service) restartOrFail(ctx context.Context, failure flowFailure) error {
	fallbacks, found := s.findFallback(ctx, failure)
	if !found {
		return s.classifyFailure(ctx, failure)
	}
	next, err := s.startFlow(ctx, Request{User: failure.user, Scopes: failure.flow.Scopes, ReturnTo: failure.flow.ReturnTo}, fallbacks)
	if err != nil {
		return err
	}
	return &RestartError{next, errcode.FromOAuth(failure.step, failure.cause, "")}
}

// findFallback returns the flow's fallbacks with one more, if one may overcome failure.
func (s *Service) findFallback(ctx context.Context, failure flowFailure) (next record.ConsentFallbacks, found bool) {
	flow := failure.flow
	next = flow.Fallbacks
	if !failure.isFromCallback && !next.NewEndpoint {
		next.NewEndpoint = s.deps.Resolver.FindMovedEndpoints(ctx, flow.Issuer, flow.IssuerMetadata, failure.cause) != nil
	}
	rejection, isFromIssuer := errors.AsType[*oauth.Error](failure.cause)
	if next != flow.Fallbacks {
		return next, true
	}
	if !isFromIssuer || !slices.Contains([]oauth.Kind{oauth.KindRejected, oauth.KindInvalidClient, oauth.KindInvalidGrant}, rejection.Kind) {
		return next, false
	}
	isInvalidScope := rejection.Code == "invalid_scope"
	mayOmitOfflineAccess := slices.Contains(flow.Scopes, scopes.OfflineAccess) && !s.scopes.RequiresOfflineAccess()
	if isInvalidScope && !next.WiderRegistration {
		// Omitting offline_access creates no client, so it comes first unless the client is a legacy one.
		next.WiderRegistration = s.deps.Clients.AllowWiderRegistration(ctx, flow, mayOmitOfflineAccess)
	}
	switch {
	case next != flow.Fallbacks:
	case mayOmitOfflineAccess && (isInvalidScope || rejection.Mentions.OfflineAccess): // Keycloak also answers not_allowed at the code exchange
		next.OmitOfflineAccess = true
	case rejection.Kind == oauth.KindInvalidClient && !next.NewClient:
		next.NewClient = s.canReplaceClient(ctx, failure)
	case rejection.Kind == oauth.KindInvalidGrant && failure.foundNewMethod:
		next.NewMethod = true
	case rejection.Code == "invalid_request" && failure.isFromCallback && !flow.IsPushed():
		next.Push = next.Push || s.supportsPush(ctx)
	}
	return next, next != flow.Fallbacks
}

// canReplaceClient reports whether a new flow would get another client. A probe must confirm a callback's error.
func (s *Service) canReplaceClient(ctx context.Context, failure flowFailure) bool {
	if failure.flow.Client.Source != record.ClientRegistered {
		return false
	}
	if discovered := s.deps.Resolver.Peek(); discovered != nil && failure.isFromCallback {
		s.deps.Clients.VerifyClient(ctx, discovered, true)
	}
	return s.deps.Clients.IsClientReplaced(ctx, failure.flow.Issuer, failure.flow.Client)
}

// supportsPush fetches the metadata again, since the issuer may have begun to require RFC 9126.
func (s *Service) supportsPush(ctx context.Context) bool {
	discovered, err := s.deps.Resolver.Rediscover(ctx, nil)
	return err == nil && discovered.Metadata.PushEndpoint != ""
}

// classifyFailure returns the error for a failure that no fallback overcomes. Only the user's
// own refusal is errcode.Declined.
func (s *Service) classifyFailure(ctx context.Context, failure flowFailure) error {
	flow, step := failure.flow, failure.step
	rejection, isFromIssuer := errors.AsType[*oauth.Error](failure.cause)
	switch {
	case !isFromIssuer:
		return failure.cause
	case rejection.Kind == oauth.KindAccessDenied:
		return errcode.New(errcode.Declined, step, "access was not granted")
	case rejection.Kind == oauth.KindInvalidGrant: // the code has expired, or was used
		return errcode.NewIssuerUnavailable(step, rejection.Detail, 0)
	case rejection.Code == "invalid_scope":
		rejection.Detail += " to the scopes " + oauth.Quote(strings.Join(flow.Scopes, " "))
		if err := s.dropUnknownScopes(ctx, failure.user, flow); err != nil {
			return err
		}
	case step == errcode.StepConsent && rejection.RejectsResource():
		rejection.Detail += " to the resource " + oauth.Quote(flow.Resource)
	}
	advice := errcode.GetTokenAdvice(rejection)
	if advice == "" && step == errcode.StepExchange && rejection.Code == "invalid_request" {
		advice = "check `client_auth` and `token_param`"
	}
	return errcode.FromOAuth(step, rejection, advice)
}

// dropUnknownScopes keeps a scope that the issuer rejects from failing every later consent. The
// next one omits those that the server required or, if there are none, those of the old grant.
func (s *Service) dropUnknownScopes(ctx context.Context, user string, flow *record.Flow) error {
	id := record.GrantID{User: user, Audience: record.ComputeAudience(flow.Issuer, flow.Resource, record.ComputeVariant(s.cfg))}
	return s.deps.Grants.Update(ctx, id, func(grant *record.Grant) error {
		if !grant.IsConnected() {
			return storage.ErrUnchanged
		}
		grant.ScopeRequirements, grant.ScopesOutdated = nil, len(grant.ScopeRequirements) == 0
		return nil
	})
}
