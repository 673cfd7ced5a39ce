package servers

import (
	"crypto"
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"sync"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
)

// proofVerifier checks DPoP proofs (RFC 9449 section 4.3).
type proofVerifier struct{ seenIDs sync.Map }

// verify returns the thumbprint of the key that signed the request's proof, or the error
// code for an invalid proof. Both are empty if there is no proof.
func (p *proofVerifier) verify(w http.ResponseWriter, r *http.Request, accessToken, nonce string) (thumbprint, errorCode string) {
	if r.Header.Get("DPoP") == "" {
		return "", ""
	}
	var claims struct {
		Jti   string `json:"jti"`
		Htm   string `json:"htm"`
		Htu   string `json:"htu"`
		Ath   string `json:"ath"`
		Nonce string `json:"nonce"`
	}
	proof, err := jwt.ParseSigned(r.Header.Get("DPoP"), []jose.SignatureAlgorithm{jose.ES256})
	if err != nil || proof.Headers[0].JSONWebKey == nil || proof.Headers[0].ExtraHeaders["typ"] != "dpop+jwt" {
		return "", "invalid_dpop_proof"
	}
	key := proof.Headers[0].JSONWebKey
	if proof.Claims(key, &claims) != nil || !key.IsPublic() {
		return "", "invalid_dpop_proof"
	}
	hash := sha256.Sum256([]byte(accessToken))
	_, replayed := p.seenIDs.LoadOrStore(claims.Jti, true)
	switch {
	case replayed, claims.Htm != r.Method, claims.Htu != "http://"+r.Host+r.URL.Path,
		accessToken != "" && claims.Ath != base64.RawURLEncoding.EncodeToString(hash[:]):
		return "", "invalid_dpop_proof"
	case nonce != "" && claims.Nonce != nonce:
		w.Header().Set("DPoP-Nonce", nonce)
		return "", "use_dpop_nonce"
	}
	sum, _ := key.Thumbprint(crypto.SHA256) // the key has just verified
	return string(sum), ""
}
