package proxy

import (
	"cmp"
	"fmt"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

func (rc *requestContext) buildErrorDetails(cause *grantbroker.Error) *errorDetails {
	details := &errorDetails{Reason: cause.Reason, Scopes: cause.Scopes}
	if rc.route == nil {
		return details
	}
	details.Upstream = rc.route.Name()
	if cause.Reason == grantbroker.ConsentRequired || cause.Reason == grantbroker.ScopeRequired && len(cause.Scopes) > 0 {
		details.ConnectURL = rc.Site.BuildConnectURL(rc.signer, rc.caller.User, details.Upstream, cause.Scopes)
	}
	return details
}

// formatErrorText returns the text for the model and the end user: what failed, and who can fix it.
func formatErrorText(cause *grantbroker.Error, details *errorDetails) string {
	name := cmp.Or(details.Upstream, "this service")
	action := "connect it in the application, then try again."
	if details.ConnectURL != "" {
		action = "open this link, then try again: " + details.ConnectURL
	}
	switch cause.Reason {
	case grantbroker.ConsentRequired:
		return fmt.Sprintf("The user's %s account is not connected. Ask them to %s", name, action)
	case grantbroker.ScopeRequired:
		if len(cause.Scopes) == 0 {
			return fmt.Sprintf("This needs more access to %s, but %s, so connecting again would not help. The account may lack a permission there, or an operator may need to set `scopes` or `tool_scopes`.", name, cause.Message)
		}
		return fmt.Sprintf("This needs more access to %s than the user has granted. Ask them to %s", name, action)
	case grantbroker.TokenRejected:
		return fmt.Sprintf("The call to %s failed: %s. The account may have no access there, or an operator may need to check the upstream's `resource`.", name, cause.Message)
	case grantbroker.Misconfigured:
		return fmt.Sprintf("An operator must fix the set-up of %s. Step %s: %s.", name, cause.Step, cause.Message)
	case grantbroker.UpstreamUnavailable:
		return fmt.Sprintf("The call to %s failed at step %s: %s.", name, cause.Step, cause.Message)
	case grantbroker.IssuerUnavailable, grantbroker.StoreUnavailable, reasonOverloaded:
		return fmt.Sprintf("For now, %s cannot be used. Step %s: %s. Nothing is lost; try again shortly.", name, cause.Step, cause.Message)
	case grantbroker.Internal:
		return fmt.Sprintf("The call to %s failed in the sidecar: %s.", name, cause.Message)
	default:
		return fmt.Sprintf("The sidecar refused the agent's request: %s.", cause.Message)
	}
}
