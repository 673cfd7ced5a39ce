package identity

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

const (
	clockLeeway = 30 * time.Second
	maxJWTBytes = 16 << 10
)

// Only algorithms with a public key: a shared secret would let any verifier sign.
var signatureAlgorithms = []jose.SignatureAlgorithm{jose.RS256, jose.RS384, jose.RS512, jose.PS256, jose.PS384, jose.PS512,
	jose.ES256, jose.ES384, jose.ES512, jose.EdDSA}

// verifiedClaims holds the claims of a JWT with a valid signature.
type verifiedClaims struct {
	jwt.Claims
	all claims
}

// verifyJWT never includes the token in an error. A failure to fetch keys is a [*errcode.Error].
func (p *Provider) verifyJWT(ctx context.Context, raw, audience string) (*verifiedClaims, error) {
	if len(raw) > maxJWTBytes {
		return nil, fmt.Errorf("the JWT is over the limit of %d bytes", maxJWTBytes)
	}
	token, err := jwt.ParseSigned(raw, signatureAlgorithms)
	if err != nil {
		return nil, errors.New("the token is not a JWT signed with a public-key algorithm")
	}
	for _, loadSnapshot := range []func(context.Context) (*providerSnapshot, error){p.getSnapshot, p.refetchForUnknownKey} {
		snapshot, err := loadSnapshot(ctx)
		if err != nil {
			return nil, err
		}
		for _, key := range snapshot.keys.FilterByID(token.Headers[0].KeyID) {
			v := new(verifiedClaims)
			err := token.Claims(key.Key, &v.Claims, &v.all)
			if err == nil {
				return v, v.validateClaims(snapshot.metadata.Issuer, audience)
			}
		}
	}
	return nil, errors.New("the JWT is not signed by a key of the issuer")
}

func (v *verifiedClaims) validateClaims(issuer, audience string) error {
	switch {
	case v.Issuer != issuer:
		return fmt.Errorf("the JWT's issuer is %s, not %s", oauth.Quote(v.Issuer), oauth.Quote(issuer))
	case !v.Audience.Contains(audience):
		return fmt.Errorf("the JWT's audience is %s, not %s", oauth.Quote(strings.Join(v.Audience, " ")), oauth.Quote(audience))
	case v.Expiry == nil:
		return errors.New("the JWT has no expiry")
	case v.ValidateWithLeeway(jwt.Expected{}, clockLeeway) != nil:
		return errors.New("the JWT has expired, or is not valid yet")
	}
	return nil
}
