package oauth

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestChallenges(t *testing.T) {
	for header, expected := range map[string]string{
		``:       "  []",
		`Bearer`: "  []",
		`Bearer resource_metadata="https://a.test/m", scope="a b"`:                          "https://a.test/m  [a b]",
		`bearer ERROR=insufficient_scope,Scope='a,b'`:                                       " insufficient_scope [a b]",
		`Bearer realm="x" resource_metadata = https://a.test/m?x=1`:                         "https://a.test/m?x=1  []",
		`Basic realm="scope=\"evil\", x", scope="theirs", Bearer scope="ours"`:              "  [ours]",
		`Negotiate YII=, Bearer error="invalid_token"`:                                      " invalid_token []",
		"Basic realm=x\nBearer scope=a":                                                     "  [a]",
		`Bearer error_description="try scope=\"admin\", really", error="invalid_token`:      " invalid_token []",
		`Bearer error="invalid_token", DPoP algs="ES256", error="use_dpop_nonce", scope=""`: " use_dpop_nonce []",
	} {
		c := ParseChallenge(http.Header{"Www-Authenticate": strings.Split(header, "\n")})
		if actual := fmt.Sprintf("%s %s %v", c.ResourceMetadata, c.Error, c.Scopes); actual != expected {
			t.Errorf("%s gives %q, expected %q", header, actual, expected)
		}
	}
}

func TestTokenRepliesThatSucceed(t *testing.T) {
	for body, expected := range map[string]string{
		`{"access_token":"a","refresh_token":"r","expires_in":60,"scope":"x y"}`:                                                       "a r 1m0s [x y]",
		`{"access_token":"a","expires_in":"3600","scope":"x,y"}`:                                                                       "a  1h0m0s [x y]",
		`{"access_token":"a","expires_in":59.5,"scope":["x","y"]}`:                                                                     "a  1m0s [x y]",
		`{"expires_in":{},"scope":7,"access_token":"a","refresh_token":"r"}`:                                                           "a r 0s []",
		`{"access_token":"a","refresh_token":null,"expires_in":-1,"error":false}`:                                                      "a  0s []",
		`{"ok":true,"token_type":"user","access_token":"a","expires_in":0}`:                                                            "a  0s []",
		"\ufeff" + `{"access_token":" a\n"}`:                                                                                           "a  0s []",
		`{"ok":true,"authed_user":{"access_token":"a","refresh_token":"r","expires_in":60,"scope":"x,y"},"team":{"access_token":"t"}}`: "a r 1m0s [x y]",
		`{"access_token":"a","authed_user":{"access_token":"b","refresh_token":"r"}}`:                                                  "a  0s []",
		`{"refresh_token":"r","data":{"access_token":"a"}}`:                                                                            "a r 0s []",
		"access_token=a&refresh_token=r&scope=x%2Cy&expires_in=60&bad=%zz\n":                                                           "a r 1m0s [x y]",
	} {
		token, err := readTokenReply("https://a.test", httpReply{status: http.StatusOK, body: []byte(body)})
		if actual := fmt.Sprintf("%s %s %v %v", string(token.AccessToken), string(token.RefreshToken), token.Lifetime, token.Scopes); err != nil || actual != expected {
			t.Errorf("%s gives %q, %v; expected %q", body, actual, err, expected)
		}
	}
}

func TestTokenRepliesThatFail(t *testing.T) {
	for _, c := range []struct {
		status   int
		body     string
		expected Kind
	}{
		{400, `{"error":"invalid_grant"}`, KindInvalidGrant},
		{403, `{"error":"INVALID_GRANT"}`, KindInvalidGrant},
		{200, `error=bad_refresh_token`, KindInvalidGrant},
		{200, `{"ok":false,"error":"token_revoked"}`, KindInvalidGrant},
		{400, `{"error":"refresh_token_expired"}`, KindInvalidGrant},
		{400, `{"error":"interaction_required"}`, KindInvalidGrant},
		{400, `{"error":{"code":"invalid_grant","message":"gone"}}`, KindInvalidGrant},
		{401, `{"error":"invalid_client"}`, KindInvalidClient},
		{200, `{"error":"incorrect_client_credentials"}`, KindInvalidClient},
		{200, `{"ok":false,"error":"bad_client_secret"}`, KindInvalidClient},
		{400, `{"error":"invalid_request"}`, KindRejected},
		{400, `{"error":"invalid_grant","error_description":"Rate limit exceeded"}`, KindTransient},
		{400, `{"error":"invalid_grant","error_codes":[50196]}`, KindTransient},
		{429, `{"error":"invalid_grant"}`, KindTransient},
		{200, `{"ok":false,"error":"ratelimited"}`, KindTransient},
		{400, `{"error":"temporarily_unavailable"}`, KindTransient},
		{401, ``, KindTransient},
		{403, `<html>invalid_grant</html>`, KindTransient},
		{403, `<a href="/help?x=1&error=invalid_grant&y=2">blocked</a>`, KindTransient},
		{200, `<html>sign in to the network</html>`, KindTransient},
		{400, `{"error":"s3cr3t-t0ken"}`, KindRejected},
		{400, `{"detail":"Invalid refresh token"}`, KindRejected},
		{400, `{"error":"invalid_grant: s3cr3t has expired"}`, KindInvalidGrant},
		{200, `{"one":{"access_token":"a"},"other":{"access_token":"b"}}`, KindTransient},
		{200, `{"bot":{"access_token":"a"}}`, KindTransient},
		{500, `{"error":"invalid_grant"}`, KindUnknownOutcome},
		{504, ``, KindUnknownOutcome},
	} {
		_, err := readTokenReply("https://a.test", httpReply{status: c.status, body: []byte(c.body)})
		if err == nil || AsError(err).Kind != c.expected || strings.Contains(err.Error(), "s3cr3t") {
			t.Errorf("%d %s gives %#v, expected kind %d", c.status, c.body, err, c.expected)
		}
	}
}

func TestLifetimeWithoutExpiresIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		now := time.Now()
		newJWT := func(expiry time.Time) string {
			return "e30." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d,"aud":7}`, expiry.Unix())) + ".x"
		}
		for name, c := range map[string]struct {
			body       string
			issuerTime time.Time
			expected   time.Duration
		}{
			"exp":                   {`{"access_token":"` + newJWT(now.Add(time.Hour)) + `"}`, now, time.Hour},
			"exp by a slow clock":   {`{"access_token":"` + newJWT(now) + `"}`, now.Add(-time.Minute), time.Minute},
			"exp in the past":       {`{"access_token":"` + newJWT(now.Add(-time.Hour)) + `"}`, now, 0},
			"expires_in before exp": {`{"expires_in":60,"access_token":"` + newJWT(now.Add(time.Hour)) + `"}`, now, time.Minute},
			"expires_at":            {fmt.Sprintf(`{"access_token":"a","expires_at":%d}`, now.Unix()+60), now, time.Minute},
			"expires_at in ms":      {fmt.Sprintf(`{"access_token":"a","expires_at":%d}`, now.UnixMilli()), now, 0},
		} {
			header := http.Header{"Date": {c.issuerTime.UTC().Format(http.TimeFormat)}}
			token, err := readTokenReply("https://a.test", httpReply{http.StatusOK, header, []byte(c.body)})
			if err != nil || token.Lifetime != c.expected {
				t.Errorf("%s: lifetime = %v, %v; expected %v", name, token.Lifetime, err, c.expected)
			}
		}
	})
}

func TestRetryAfter(t *testing.T) {
	const date = "Mon, 01 Jan 2001 00:00:00 GMT" // the server's clock can differ from the local one
	for value, expected := range map[string]time.Duration{"": 0, "soon": 0, "NaN": 0, "0": time.Second, "120": 2 * time.Minute,
		"99999999999999": time.Hour, "Mon, 01 Jan 2001 00:00:30 GMT": 30 * time.Second} {
		if actual := (httpReply{header: http.Header{"Retry-After": {value}, "Date": {date}}}).parseRetryAfter(); actual != expected {
			t.Errorf("Retry-After: %s gives %v, expected %v", value, actual, expected)
		}
	}
}

func TestSecretDoesNotPrint(t *testing.T) {
	client := Client{ID: "id", Secret: "s3cr3t"}
	if text := fmt.Sprintf("%v %+v %#v %s %q", client, client, client, client.Secret, client.Secret); strings.Contains(text, "s3cr3t") {
		t.Error(text)
	}
}
