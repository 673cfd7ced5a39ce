package oauth

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/http/httpguts"

	"github.com/mcpsidecar/mcp-sidecar/tests/fuzz"
)

// scopeTokenPattern is RFC 6749 section 3.3, without the comma.
var scopeTokenPattern = regexp.MustCompile(`^[\x21\x23-\x2b\x2d-\x5b\x5d-\x7e]+$`)

func FuzzScopes(f *testing.F) {
	fuzz.Text(f, []string{"a b a", "repo,gist, read:org", "https://www.googleapis.com/auth/drive\topenid\r\n", `a"b c\d é ok`}, func(t *testing.T, text string) {
		var expected []string
		for _, word := range regexp.MustCompile(`[\x00-\x20,]`).Split(text, -1) {
			if scopeTokenPattern.MatchString(word) && !slices.Contains(expected, word) {
				expected = append(expected, word)
			}
		}
		actual := ParseScopes(text)
		if !slices.Equal(actual, expected) || !slices.Equal(Union(actual, actual), actual) {
			t.Errorf("ParseScopes(%q) = %q, expected %q", text, actual, expected)
		}
		if granted := ParseGrantedScopes(text); granted != nil && !slices.Equal(granted, expected) {
			t.Errorf("ParseGrantedScopes(%q) = %q, which is part of the list", text, granted)
		}
	})
}

func FuzzChallenge(f *testing.F) {
	parse := func(lines ...string) Challenge { return ParseChallenge(http.Header{"Www-Authenticate": lines}) }
	fuzz.Text(f, []string{
		`Bearer resource_metadata="https://a.example/m", error="insufficient_scope", scope="a b"`,
		`Basic realm="x, Bearer scope=\"c\"", DPoP algs=ES256 error=use_dpop_nonce`, `bearer scope='a,b';error = x`, `Negotiate abc==, Bearer`,
	}, func(t *testing.T, text string) {
		if c := parse(text); slices.ContainsFunc(c.Scopes, func(s string) bool { return !scopeTokenPattern.MatchString(s) }) {
			t.Errorf("%q has the scopes %q", text, c.Scopes)
		}
		if c := parse(text, `Bearer scope="a"`); c.Scopes == nil || c.IsDPoPOnly() {
			t.Errorf("%q hides the next line: %+v", text, c)
		}
		// Quoted text is one value, whatever it looks like, and another scheme's parameters are ignored.
		quoted := `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(text) + `"`
		c := parse(fmt.Sprintf(`Basic scope=%s, DPoP realm=%[1]s, resource_metadata=%[1]s`, quoted))
		if c.ResourceMetadata != text || c.Error != "" || c.Scopes != nil || !c.IsDPoPOnly() {
			t.Errorf("%s was read as %+v", quoted, c)
		}
	})
}

// buildJSONObject returns a JSON object in which each of the names has value, and then the rest.
func buildJSONObject(names, value, rest string) []byte {
	object := []byte("{")
	for name := range strings.FieldsSeq(names) {
		object = fmt.Appendf(object, "%q:%s,", name, value)
	}
	return append(object, rest+"}"...)
}

func FuzzTokenReply(f *testing.F) {
	safeError := regexp.MustCompile(`^"endpoint" (answered \d+ ([a-z_.]{1,48}|with no OAuth reply|with an unrecognized error code)|issued an access token that is .* in a header)$`)
	fuzz.Text(f, []string{
		`{"access_token":"a","refresh_token":"r","expires_in":"3600","scope":["a","b"],"token_type":"DPoP"}`,
		"\ufeff" + `{"error":"invalid_grant","error_description":"AADSTS50196"}`, `access_token=a%0Ab&expires_in=1e99&scope=a,b&error=bad_refresh_token`,
		`[1,null,{}]`, `-1e999`, `"NaN"`, `null`,
	}, func(t *testing.T, text string) {
		for _, status := range []int{200, 400, 429, 503} {
			token, err := readTokenReply("endpoint", httpReply{status: status, body: []byte(text)})
			switch {
			case err == nil && (status != 200 || token.AccessToken == "" || !httpguts.ValidHeaderFieldValue(string(token.AccessToken)) || token.Lifetime < 0):
				t.Errorf("%d %q gave the token %q for %v", status, text, string(token.AccessToken), token.Lifetime)
			case err != nil && !safeError.MatchString(err.Error()):
				t.Errorf("the error may quote the reply: %v", err)
			case status > 400 && AsError(err).Kind != KindTransient && AsError(err).Kind != KindUnknownOutcome:
				t.Errorf("%d %q was classified as permanent", status, text)
			}
		}
		if body := buildJSONObject("expires_in scope token_type id_token error extra", text, `"access_token":"a","refresh_token":"r"`); json.Valid([]byte(text)) && json.Valid(body) {
			if token, err := readTokenReply("endpoint", httpReply{status: 200, body: body}); err != nil || token.AccessToken != "a" || token.RefreshToken != "r" {
				t.Errorf("the malformed value %s invalidated the tokens: %v", text, err)
			}
		}
	})
}

// assertRoundTrips checks that a document reads back from a row as it was published.
func assertRoundTrips[T any](t *testing.T, text string) {
	published, isObject := decodeObject[T]([]byte(text))
	if !isObject {
		return
	}
	var stored T
	row, err := json.Marshal(published)
	if err := cmp.Or(err, json.Unmarshal(row, &stored)); err != nil || fmt.Sprint(stored) != fmt.Sprint(published) {
		t.Errorf("%+v was stored as %+v: %v", published, stored, err)
	}
}

func FuzzMetadata(f *testing.F) {
	fuzz.Text(f, []string{
		`{"issuer":"https://a.example","token_endpoint":"https://a.example/t","scopes_supported":"a b","client_id_metadata_document_supported":"true"}`,
		`{"resource":"https://a.example/mcp","authorization_servers":["https://b.example",1],"dpop_bound_access_tokens_required":true}`,
		`{"keys":[{"kty":"oct","k":"YQ"},{"kty":"OKP","crv":"Ed25519","x":"11qYAYKxCrfVS_7TyWQHOg7hcvPapiMlrwIaaPcHURo"}]}`,
		`<!doctype html>`, `public, max-age="1e30"`, `Fri, 31 Dec 9999 23:59:59 GMT`, `12.5`,
	}, func(t *testing.T, text string) {
		assertRoundTrips[IssuerMetadata](t, text)
		assertRoundTrips[ResourceMetadata](t, text)
		keys, _ := decodeObject[KeySet]([]byte(text))
		for _, key := range keys {
			if !key.IsPublic() {
				t.Errorf("%q gave a key that can sign", text)
			}
		}
		body := buildJSONObject("issuer jwks_uri scopes_supported authorization_response_iss_parameter_supported", text, `"token_endpoint":"t"`)
		m, isObject := decodeObject[IssuerMetadata](body)
		if json.Valid([]byte(text)) && json.Valid(body) && (!isObject || m.TokenEndpoint != "t") {
			t.Errorf("the malformed value %s invalidated the document", text)
		}
		header := http.Header{"Cache-Control": {text}, "Expires": {text}, "Retry-After": {text}}
		ttl, retryAfter := parseCacheTTL(header), (httpReply{header: header}).parseRetryAfter()
		if ttl < minMetadataTTL || ttl > maxMetadataTTL || retryAfter < 0 || retryAfter > maxRetryAfter {
			t.Errorf("%q gave a TTL of %v and a Retry-After of %v", text, ttl, retryAfter)
		}
	})
}

// FuzzURLs checks that a resource covers an endpoint only where net/http would dial the same address.
func FuzzURLs(f *testing.F) {
	getAddress := func(u *url.URL) [3]string {
		return [3]string{u.Scheme, strings.ToLower(u.Hostname()), cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])}
	}
	fuzz.Text(f, []string{
		"HTTPS://A.example:443/ https://a.example/mcp", "https://a.example/m https://a.example/mcp?x=/", "http://[::1]:80 http://[::1]:8080/",
		"https://a.example https://a.example.evil.example", "https://a.example https://a.example@evil.example/a%2Fb#c", "https:/ https://a.example",
	}, func(t *testing.T, text string) {
		resource, endpoint, _ := strings.Cut(text, " ")
		e, err := url.Parse(endpoint)
		if err != nil || e.Hostname() == "" || e.Scheme != "http" && e.Scheme != "https" {
			return // no upstream has such a URL
		}
		if !IsSameOrParentURL(endpoint, endpoint) {
			t.Errorf("%q does not cover itself", endpoint)
		}
		withSecrets := *e
		withSecrets.User, withSecrets.RawQuery, withSecrets.Fragment = url.UserPassword("u", "hidden"), "hidden", "hidden"
		if shown := RedactURL(withSecrets.String()); strings.Contains(shown, "hidden") && !strings.Contains(RedactURL(endpoint), "hidden") {
			t.Errorf("RedactURL returned %s", shown)
		}
		if !IsSameOrParentURL(resource, endpoint) {
			return
		}
		r, err := url.Parse(resource)
		if err != nil || getAddress(r) != getAddress(e) || !strings.HasPrefix(e.EscapedPath()+"/", strings.TrimSuffix(r.EscapedPath(), "/")+"/") {
			t.Errorf("%q covers %q", resource, endpoint)
		}
	})
}
