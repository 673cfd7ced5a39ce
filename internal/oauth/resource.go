package oauth

import (
	"context"
	"net/url"
	"strings"
)

// ResourceMetadata is the part of RFC 9728 section 2 that a client acts on.
type ResourceMetadata struct {
	Resource     string      `json:"resource"`
	Issuers      LenientList `json:"authorization_servers"`
	Scopes       LenientList `json:"scopes_supported,omitempty"`
	RequiresDPoP LenientBool `json:"dpop_bound_access_tokens_required,omitempty"`
}

// FetchResourceMetadata fetches the endpoint's metadata: from the URL that a challenge
// named, if any, else from the well-known URLs for its path and for its origin.
func (c HTTPClient) FetchResourceMetadata(ctx context.Context, endpoint *url.URL, challengeURL string) (FetchResult[ResourceMetadata], error) {
	var urls []string
	if u, err := endpoint.Parse(challengeURL); challengeURL != "" && err == nil {
		urls = append(urls, u.String())
	}
	root, path := GetOrigin(endpoint)+"/.well-known/oauth-protected-resource", endpoint.EscapedPath()
	urls = append(urls, root+strings.TrimSuffix(path, "/"))
	if path != "/" {
		urls = append(urls, root+path)
	}
	return c.fetchFirstDocument(ctx, append(urls, root), func(m ResourceMetadata) *Error {
		if m.Resource == "" && len(m.Issuers) == 0 {
			return &Error{Kind: KindNotFound}
		}
		return nil
	})
}
