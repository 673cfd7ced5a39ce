package link

import (
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
	"github.com/mcpsidecar/mcp-sidecar/internal/signing"
	"github.com/mcpsidecar/mcp-sidecar/tests/fuzz"
)

func FuzzLink(f *testing.F) {
	signer, err := signing.NewSigner(signing.GenerateKey())
	if err != nil {
		f.Fatal(err)
	}
	fuzz.Text(f, []string{"alice|a b", "a&for=1.x#|x+y%20&scope=z", "for=99999999999.AAAAAAAAAAAAAAAAAAAAAA&scope=admin", "\xff\x00|"}, func(t *testing.T, text string) {
		forged, _ := url.ParseQuery(text)
		if result, scopes := VerifyConnectURL(signer, forged, "alice", "notes"); result == SignedForUser || scopes != nil {
			t.Errorf("%q is accepted as a signed link", text)
		}

		user, scope, _ := strings.Cut(text, "|")
		requestedScopes := oauth.ParseScopes(scope)
		link, err := url.Parse(NewSite("https://agent.example/mcp").BuildConnectURL(signer, user, "notes", requestedScopes))
		if err != nil || link.Path != "/mcp/connect/notes" || link.Fragment != "" {
			t.Fatalf("the link is %v: %v", link, err)
		}
		if result, scopes := VerifyConnectURL(signer, link.Query(), user, "notes"); result != SignedForUser || !slices.Equal(scopes, requestedScopes) {
			t.Errorf("verifying %v for its user gives %v, %q", link, result, scopes)
		}
		widened := link.Query()
		widened.Set("scope", widened.Get("scope")+" admin")
		for _, other := range []struct {
			query          url.Values
			user, upstream string
		}{{link.Query(), user + " ", "notes"}, {link.Query(), user + "n", "otes"}, {link.Query(), user, "code"}, {widened, user, "notes"}} {
			if result, scopes := VerifyConnectURL(signer, other.query, other.user, other.upstream); result != SignatureMismatch || scopes != nil {
				t.Errorf("%+v verifies as %v, %q", other, result, scopes)
			}
		}
	})
}
