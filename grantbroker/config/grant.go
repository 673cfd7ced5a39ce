package config

// A Grant is a way of getting the credential that calls carry.
type Grant string

// The values of [Upstream.Grant].
const (
	AuthorizationCode Grant = "authorization_code" // the user consents in a browser; the default
	ClientCredentials Grant = "client_credentials" // one token for the fleet
	JWTBearer         Grant = "jwt_bearer"         // one token for the fleet, for a workload's JWT
	TokenExchange     Grant = "token_exchange"     // the user's JWT is exchanged at the issuer
	OnBehalfOf        Grant = "on_behalf_of"       // the same, by Entra's on-behalf-of flow
	IDJAG             Grant = "id_jag"             // the same, through the company's identity provider
	UserKey           Grant = "user_key"           // the user submits an API key
	SharedKey         Grant = "shared_key"         // one API key, from a file
)

var allGrants = []Grant{AuthorizationCode, ClientCredentials, IDJAG, JWTBearer, OnBehalfOf, SharedKey, TokenExchange, UserKey}

// NeedsSubject reports whether the grant exchanges the caller's verified JWT.
func (g Grant) NeedsSubject() bool { return g == TokenExchange || g == OnBehalfOf || g == IDJAG }

// UsesAPIKey reports whether the credential is an API key, which has no issuer.
func (g Grant) UsesAPIKey() bool { return g == UserKey || g == SharedKey }

// IsAutomatic reports whether the grant gets OAuth tokens without a user's consent.
func (g Grant) IsAutomatic() bool {
	return g.NeedsSubject() || g == ClientCredentials || g == JWTBearer
}
