package servers

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"maps"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"golang.org/x/oauth2"
)

// AgentAudience is the audience of a Provider's JWTs, and the id of its one client.
const AgentAudience = "agent"

// A Provider is a company's identity provider. It signs JWTs, signs browsers in by
// OpenID Connect, and exchanges its JWTs for identity assertions.
type Provider struct {
	*Server

	mu     sync.Mutex
	key    jose.JSONWebKey
	claims Document // added to ID tokens
	codes  map[string]url.Values
}

// NewProvider starts a provider.
func NewProvider() *Provider {
	p := &Provider{codes: map[string]url.Values{}}
	p.RotateKey()
	mux := http.NewServeMux()
	mux.HandleFunc("GET /.well-known/openid-configuration", func(w http.ResponseWriter, _ *http.Request) {
		WriteJSON(w, http.StatusOK, Document{"issuer": p.URL, "jwks_uri": p.URL + "/keys",
			"authorization_endpoint": p.URL + "/authorize", "token_endpoint": p.URL + "/token"})
	})
	mux.HandleFunc("GET /keys", func(w http.ResponseWriter, _ *http.Request) { WriteJSON(w, http.StatusOK, p.Keys()) })
	mux.HandleFunc("GET /authorize", p.handleAuthorize)
	mux.HandleFunc("POST /token", p.handleToken)
	p.Server = NewServer(mux)
	return p
}

// RotateKey replaces the signing key, and withdraws the old one.
func (p *Provider) RotateKey() {
	key, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader) // it cannot fail
	p.mu.Lock()
	defer p.mu.Unlock()
	p.key = jose.JSONWebKey{Key: key, KeyID: rand.Text(), Use: "sig"}
}

func (p *Provider) signingKey() *jose.JSONWebKey {
	p.mu.Lock()
	defer p.mu.Unlock()
	return new(p.key)
}

// Keys returns the provider's JWK set.
func (p *Provider) Keys() Document {
	return Document{"keys": []jose.JSONWebKey{p.signingKey().Public()}}
}

// SetClaims adds claims to the ID tokens of later sign-ins.
func (p *Provider) SetClaims(claims Document) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.claims = claims
}

// SignJWT returns a token for subject. claims override the default claims, and a nil value removes one.
func (p *Provider) SignJWT(subject string, claims Document) string {
	all := map[string]any{"iss": p.URL, "aud": AgentAudience, "sub": subject, "iat": time.Now().Unix(), "exp": time.Now().Add(time.Hour).Unix()}
	maps.Copy(all, claims)
	maps.DeleteFunc(all, func(_ string, value any) bool { return value == nil })
	signer, _ := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: p.signingKey()}, nil) // the key is always valid
	token, _ := jwt.Signed(signer).Claims(all).Serialize()
	return token
}

// VerifyJWT returns the subject of token, and whether this provider signed it for audience.
func (p *Provider) VerifyJWT(token, audience string) (string, bool) {
	var claims jwt.Claims
	parsed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.ES256})
	isValid := err == nil && parsed.Claims(p.signingKey().Public().Key, &claims) == nil && claims.Validate(jwt.Expected{AnyAudience: jwt.Audience{audience}}) == nil
	return claims.Subject, isValid
}

func (p *Provider) handleAuthorize(w http.ResponseWriter, r *http.Request) {
	params, code := r.URL.Query(), newSecret("code")
	params.Set("subject", readCookie(r, userCookie))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.codes[code] = params
	w.Header().Set("Location", params.Get("redirect_uri")+"?"+url.Values{"state": params["state"], "code": {code}}.Encode())
	w.WriteHeader(http.StatusFound)
}

func (p *Provider) handleToken(w http.ResponseWriter, r *http.Request) {
	if r.FormValue("grant_type") == TokenExchange {
		subject, isValid := p.VerifyJWT(r.FormValue("subject_token"), AgentAudience)
		if !isValid || r.FormValue("requested_token_type") != "urn:ietf:params:oauth:token-type:id-jag" {
			writeOAuthError(w, http.StatusBadRequest, "invalid_grant")
			return
		}
		WriteJSON(w, http.StatusOK, Document{"access_token": p.SignJWT(subject, Document{"aud": r.FormValue("audience")}), "token_type": "N_A"})
		return
	}
	p.mu.Lock()
	params, claims := p.codes[r.FormValue("code")], Document{}
	delete(p.codes, r.FormValue("code"))
	claims["nonce"] = params.Get("nonce")
	maps.Copy(claims, p.claims)
	p.mu.Unlock()
	if params.Get("code_challenge") != oauth2.S256ChallengeFromVerifier(r.FormValue("code_verifier")) {
		writeOAuthError(w, http.StatusBadRequest, "invalid_grant")
		return
	}
	WriteJSON(w, http.StatusOK, Document{"access_token": newSecret("access"), "id_token": p.SignJWT(params.Get("subject"), claims)})
}
