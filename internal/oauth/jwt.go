package oauth

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"encoding/base64"
	"errors"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"golang.org/x/crypto/ssh"
)

// An AssertionKey signs client assertions (RFC 7523 section 2.2).
type AssertionKey struct{ signer jose.Signer }

// ParseAssertionKey reads an RSA, ECDSA or Ed25519 private key from PEM. id may be empty.
func ParseAssertionKey(pem, id string) (*AssertionKey, error) {
	private, err := ssh.ParseRawPrivateKey([]byte(pem)) // it reads PKCS #8, PKCS #1 and SEC 1 alike
	if err != nil {
		return nil, errors.New("it is not an unencrypted private key in PEM")
	}
	key := jose.SigningKey{Algorithm: selectAlgorithm(private), Key: jose.JSONWebKey{Key: private, KeyID: id}}
	signer, err := jose.NewSigner(key, new(jose.SignerOptions).WithType("JWT"))
	if err != nil {
		return nil, errors.New("it must be an RSA, ECDSA or Ed25519 key")
	}
	return &AssertionKey{signer}, nil
}

func selectAlgorithm(key crypto.PrivateKey) jose.SignatureAlgorithm {
	switch key := key.(type) {
	case *rsa.PrivateKey:
		return jose.RS256
	case ed25519.PrivateKey:
		return jose.EdDSA
	case *ecdsa.PrivateKey:
		return map[elliptic.Curve]jose.SignatureAlgorithm{elliptic.P256(): jose.ES256, elliptic.P384(): jose.ES384, elliptic.P521(): jose.ES512}[key.Curve]
	}
	return ""
}

func (k *AssertionKey) signAssertion(clientID, audience string) (string, error) {
	now := time.Now()
	return jwt.Signed(k.signer).Claims(jwt.Claims{
		Issuer: clientID, Subject: clientID, Audience: jwt.Audience{audience}, ID: rand.Text(),
		IssuedAt: jwt.NewNumericDate(now), Expiry: jwt.NewNumericDate(now.Add(2 * time.Minute)),
	}).Serialize()
}

// ParseAudience returns the aud of an access token that is a JWT, unverified: it is only for display.
func ParseAudience(token string) []string { return readClaims[jwt.Claims](token).Audience }

// ParseExpiry returns the exp of an access token that is a JWT, or the zero time. It is
// unverified, and only schedules a refresh.
func ParseExpiry(token string) time.Time {
	claims := readClaims[struct {
		Expiry lenientSeconds `json:"exp"`
	}](token)
	if claims.Expiry == 0 {
		return time.Time{}
	}
	return time.Unix(int64(claims.Expiry), 0)
}

// readClaims returns the zero T for a token that is not a JWT.
func readClaims[T any](token string) (claims T) {
	if parts := strings.Split(token, "."); len(parts) == 3 {
		payload, _ := base64.RawURLEncoding.DecodeString(strings.TrimRight(parts[1], "="))
		claims, _ = decodeObject[T](payload)
	}
	return claims
}
