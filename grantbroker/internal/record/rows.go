package record

import (
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

// A Discovery is the row of what a server and its issuer published. The settings are applied
// each time it is read, so that a stored row never outlives the setting that allowed it.
type Discovery struct {
	storage.Header
	ChallengeScopes []string  `json:"challenge_scopes,omitempty"`
	OnlyDPoP        bool      `json:"only_dpop,omitempty"` // according to the challenge
	RenewAt         time.Time `json:"renew_at"`

	// ProtocolVersion is the MCP version that an authenticated server/discover has shown, if any has.
	ProtocolVersion string `json:"protocol_version,omitempty"`

	ResourceMetadataURL string                  `json:"resource_metadata_url,omitempty"`
	ResourceMetadata    *oauth.ResourceMetadata `json:"resource_metadata,omitempty"` // nil if none is published

	// Issuer is the URL that IssuerMetadata was fetched for. Grants are stored under that,
	// never under the name in a document.
	Issuer         string                `json:"issuer"`
	IssuerMetadata *oauth.IssuerMetadata `json:"issuer_metadata,omitempty"` // nil if none is published or needed

	// AudienceChangedAt is when the server last named another issuer or resource than before.
	AudienceChangedAt time.Time `json:"audience_changed_at,omitzero"`
}

// RequiresDPoP reports whether the server accepts only DPoP-bound tokens.
func (d *Discovery) RequiresDPoP() bool {
	return d.OnlyDPoP || d.ResourceMetadata != nil && bool(d.ResourceMetadata.RequiresDPoP)
}

// ListIssuers returns the issuers that the server names.
func (d *Discovery) ListIssuers() []string {
	if d.ResourceMetadata == nil {
		return nil
	}
	return d.ResourceMetadata.Issuers
}

// ListResourceScopes returns the server's scopes_supported.
func (d *Discovery) ListResourceScopes() []string {
	if d.ResourceMetadata == nil {
		return nil
	}
	return d.ResourceMetadata.Scopes
}

// A Flow is the row of a consent in progress. It fixes everything that the code exchange
// needs, so that no later change of metadata can send the code elsewhere.
type Flow struct {
	storage.Header
	Used        bool   `json:"used,omitempty"`
	Upstream    string `json:"upstream,omitempty"`
	UpstreamURL string `json:"upstream_url,omitempty"`
	ReturnTo    string `json:"return_to,omitempty"`

	Issuer         string               `json:"issuer,omitempty"`
	IssuerMetadata oauth.IssuerMetadata `json:"issuer_metadata,omitzero"`
	Resource       string               `json:"resource,omitempty"`
	Client         Client               `json:"client,omitzero"`
	Scopes         []string             `json:"scopes,omitempty"`
	Verifier       oauth.Secret         `json:"verifier,omitempty"`
	DPoPKey        oauth.Secret         `json:"dpop_key,omitempty"`

	Fallbacks ConsentFallbacks `json:"fallbacks,omitzero"`
}

// IsPushed reports whether the authorization request goes to the issuer directly (RFC 9126).
func (f *Flow) IsPushed() bool {
	return f.IssuerMetadata.PushEndpoint != "" && (bool(f.IssuerMetadata.RequiresPush) || f.Fallbacks.Push)
}

// ConsentFallbacks are the changes made so far to a consent that the issuer rejected. Each
// is made at most once, which bounds the restarts. They are not shared between consents,
// since an issuer may reject a request for some users only.
type ConsentFallbacks struct {
	NewClient         bool `json:"new_client,omitempty"`   // the issuer no longer knew the client
	NewMethod         bool `json:"new_method,omitempty"`   // the search for the client's method spent the code
	NewEndpoint       bool `json:"new_endpoint,omitempty"` // the token or push endpoint had moved
	WiderRegistration bool `json:"wider_registration,omitempty"`
	OmitOfflineAccess bool `json:"omit_offline_access,omitempty"`
	Push              bool `json:"push,omitempty"` // although the metadata does not require it
}

// A Revocation is the row that says when a user was last offboarded. A tombstone cannot,
// since the user's JWT could get a new grant for an upstream that has no row yet.
type Revocation struct {
	storage.Header
	RevokedAt time.Time `json:"at"`
}

// A SigningKey is the row of the fleet's random MAC key.
type SigningKey struct {
	storage.Header
	Key []byte `json:"key"`
}
