package oauth

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
)

// CodeUseNonce is the error code with which an issuer or a resource asks for its nonce
// in the proof (RFC 9449 sections 8 and 9).
const CodeUseNonce = "use_dpop_nonce"

// GenerateDPoPKey returns a P-256 key for DPoP (RFC 9449), in the form that is stored.
func GenerateDPoPKey() (Secret, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", err
	}
	raw, err := key.Bytes()
	return Secret(base64.RawURLEncoding.EncodeToString(raw)), err
}

// A ProofSigner makes the DPoP proofs of one key.
type ProofSigner struct{ signer jose.Signer }

var errInvalidDPoPKey = errors.New("the stored DPoP key is not a valid P-256 key")

// NewProofSigner returns the signer for a key from GenerateDPoPKey.
func NewProofSigner(key Secret) (*ProofSigner, error) {
	raw, err := base64.RawURLEncoding.DecodeString(string(key))
	if err != nil {
		return nil, errInvalidDPoPKey
	}
	private, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), raw)
	if err != nil {
		return nil, errInvalidDPoPKey
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: private}, (&jose.SignerOptions{EmbedJWK: true}).WithType("dpop+jwt"))
	return &ProofSigner{signer}, err
}

// AddProof adds a proof to req (RFC 9449 section 4.2). accessToken is empty at a token
// endpoint, and nonce until the server has sent one.
func (p *ProofSigner) AddProof(req *http.Request, accessToken, nonce string) error {
	claims := struct {
		ID        string `json:"jti"`
		Method    string `json:"htm"`
		URL       string `json:"htu"`
		IssuedAt  int64  `json:"iat"`
		TokenHash string `json:"ath,omitempty"`
		Nonce     string `json:"nonce,omitempty"`
	}{ID: rand.Text(), Method: req.Method, IssuedAt: time.Now().Unix(), Nonce: nonce,
		URL: (&url.URL{Scheme: req.URL.Scheme, Host: req.URL.Host, Path: req.URL.Path, RawPath: req.URL.RawPath}).String()}
	if accessToken != "" {
		sum := sha256.Sum256([]byte(accessToken))
		claims.TokenHash = base64.RawURLEncoding.EncodeToString(sum[:])
	}
	payload, err := json.Marshal(claims)
	if err != nil {
		return err
	}
	signed, err := p.signer.Sign(payload)
	if err != nil {
		return err
	}
	proof, err := signed.CompactSerialize()
	req.Header["Dpop"] = []string{proof}
	return err
}

// GetNonce returns the DPoP nonce of a reply, or "" if it is missing or too long.
func GetNonce(header http.Header) string {
	const maxBytes = 1024
	if nonce := header.Get("Dpop-Nonce"); len(nonce) <= maxBytes {
		return nonce
	}
	return ""
}

// A NonceCache keeps the last DPoP nonce from one server. The zero value is empty.
type NonceCache struct{ last atomic.Pointer[string] }

// Get returns the nonce, or "" if there is none.
func (c *NonceCache) Get() string {
	if last := c.last.Load(); last != nil {
		return *last
	}
	return ""
}

// Set stores nonce, unless it is empty.
func (c *NonceCache) Set(nonce string) {
	if nonce != "" {
		c.last.Store(&nonce)
	}
}
