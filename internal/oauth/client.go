package oauth

import (
	"encoding/base64"
	"net/http"
	"net/url"
	"slices"
)

// A Method is a client authentication method.
type Method string

// The methods of RFC 7591 section 2, and the non-standard variants that some issuers require.
const (
	MethodNone           Method = "none"
	MethodBasic          Method = "client_secret_basic"
	MethodPost           Method = "client_secret_post"
	MethodPrivateKeyJWT  Method = "private_key_jwt"
	MethodBasicUnescaped Method = "basic_unescaped"
	MethodBasicWithID    Method = "basic_with_id"
	// MethodEndpointJWT addresses the assertion to the token endpoint, not to the issuer.
	MethodEndpointJWT Method = "private_key_jwt_to_endpoint"
)

// StandardName returns the method's name in RFC 7591.
func (m Method) StandardName() Method {
	if m == MethodBasicUnescaped || m == MethodBasicWithID {
		return MethodBasic
	}
	return m
}

// SelectSecretMethod picks how to send a secret to this issuer, or MethodNone if it accepts none.
func (m IssuerMetadata) SelectSecretMethod() Method {
	switch {
	case len(m.AuthMethods) == 0, slices.Contains(m.AuthMethods, string(MethodBasic)): // the default of RFC 8414
		return MethodBasic
	case slices.Contains(m.AuthMethods, string(MethodPost)):
		return MethodPost
	}
	return MethodNone
}

// SelectRegistrationMethod picks the method to register for. Post comes first: some issuers
// list Basic too, and then require client_id in the form.
func (m IssuerMetadata) SelectRegistrationMethod() Method {
	if slices.Contains(m.AuthMethods, string(MethodPost)) {
		return MethodPost
	}
	return m.SelectSecretMethod()
}

// A Client is an OAuth client's credentials.
type Client struct {
	ID     string `json:"id"`
	Secret Secret `json:"secret,omitempty"`
	Method Method `json:"method"`

	// Key and Issuer are for a JWT method.
	Key    *AssertionKey `json:"-"`
	Issuer string        `json:"-"`
}

// authenticate uses exactly one method (RFC 6749 section 2.3).
func (c Client) authenticate(endpoint string, header http.Header, form url.Values) error {
	id, secret := c.ID, string(c.Secret)
	if c.Method.StandardName() != MethodBasic || c.Method == MethodBasicWithID {
		setIfNotEmpty(form, "client_id", id)
	}
	switch c.Method {
	case MethodPost:
		form.Set("client_secret", secret)
	case MethodBasic, MethodBasicWithID:
		id, secret = url.QueryEscape(id), url.QueryEscape(secret)
		fallthrough
	case MethodBasicUnescaped:
		header.Set("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(id+":"+secret)))
	case MethodPrivateKeyJWT, MethodEndpointJWT:
		audience := c.Issuer
		if c.Method == MethodEndpointJWT {
			audience = endpoint
		}
		assertion, err := c.Key.signAssertion(id, audience)
		form.Set("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer")
		form.Set("client_assertion", assertion)
		return err
	case MethodNone:
	}
	return nil
}
