package caddymodule

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/mcpsidecar/mcp-sidecar/tests/fuzz"
)

// FuzzCaddyfileBlock checks that a block is rejected with its line, or else loads.
func FuzzCaddyfileBlock(f *testing.F) {
	f.Chdir(f.TempDir())
	readsEnvironment := regexp.MustCompile(`^/|\.\.|\{(file|env)\.`) // settings that name files are read
	fuzz.Text(f, []string{
		"store memory\nmax_body 1MiB\nupstream a https://a.example/mcp",
		"vault https://v.example {\nprefix p\nauth kubernetes r\n}\nupstream a https://a.example {\nissuer https://i.example\nclient_id c\nclient_secret s\nscopes a b\ndpop\n}",
		"store memory\npublic_url https://p.example/m\nreturn_origins https://r.example\nbrowser_user app http://127.0.0.1/w {\nheader U\n}\nupstream a https://a.example {\ntool_scopes t s\nauthorize_param a \"b c\"\nclient_document\n}",
		"store memory\nagent_user jwt {\nissuer https://i.example\naudience a\nrequire g x y\n}\nupstream a https://a.example {\ngrant user_key\nkey_header K\n}",
		"browser_user oidc https://i.example {\nclient_id c\nclaim email\n}\nagent_user header U\n# a comment",
	}, func(t *testing.T, text string) {
		tokens, err := caddyfile.Tokenize([]byte(appName+" {\n"+text+"\n}"), "Caddyfile")
		if err != nil || slices.ContainsFunc(tokens, func(token caddyfile.Token) bool { return readsEnvironment.MatchString(token.Text) }) {
			return
		}
		app, err := parseApp(caddyfile.NewDispenser(tokens), nil)
		if err != nil {
			if !strings.Contains(err.Error(), ", at Caddyfile:") {
				t.Errorf("the error has no line: %v", err)
			}
			return
		}
		var c Config
		adapted := app.(httpcaddyfile.App).Value
		if err := caddy.StrictUnmarshalJSON(adapted, &c); err != nil {
			t.Fatalf("%s does not load: %v", adapted, err)
		}
		if len(c.Upstreams) == 0 || (c.Vault == nil) == (c.Store == "") {
			t.Errorf("%s was accepted", adapted)
		}
		_, problems := c.resolve()
		for _, p := range problems.Problems() {
			if !p.Environmental {
				t.Errorf("%s was adapted, but fails to resolve: %v", adapted, p)
			}
		}
	})
}
