package caddymodule_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/caddymodule"
)

func resolveJSON(t *testing.T, text string) (caddymodule.Config, error) {
	t.Helper()
	var config caddymodule.Config
	if err := json.Unmarshal([]byte(text), &config); err != nil {
		t.Fatal(err)
	}
	return config.Resolve()
}

// A string field that no declaration covers fails this test.
func TestEveryStringRejectsUnsupportedPlaceholders(t *testing.T) {
	golden, err := os.ReadFile("testdata/every-setting.json")
	if err != nil {
		t.Fatal(err)
	}
	const alternatives = `{"store":"memory","agent_user":{"header":"X-A"},"browser_user":{"app":{"url":"http://a.test","header":"X-A","sign_in_url":"/in"}}}`
	jsonString := regexp.MustCompile(`"([^"]*)"(:?)`)
	userKeys := map[string]bool{"write": true, "access_type": true}
	for _, text := range []string{string(golden), alternatives} {
		for _, match := range jsonString.FindAllStringSubmatchIndex(text, -1) {
			original, isKey := text[match[2]:match[3]], match[5] > match[4]
			if isKey && !userKeys[original] {
				continue
			}
			for _, placeholder := range []string{"{header.X}", "{http.request.host}", "{host}", "{?query}", "{vars.a}", "{query.x}",
				"{system.hostname}", "{time.now.unix}", "{evn.X}", "{ENV.X}", "{env.}", "{$X}", "{args[0]}"} {
				_, err := resolveJSON(t, text[:match[3]]+placeholder+text[match[3]:])
				if err == nil || !strings.Contains(err.Error(), "is not expanded") {
					t.Errorf("%s after %q, at offset %d, was not rejected", placeholder, original, match[3])
				}
			}
		}
	}
}

func TestSecretKeepsBracesAndIsExpandedOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "the secret")
	if err := os.WriteFile(path, []byte("\ufeff{env.OUTER}\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("OUTER", "{env.INNER}{host}")
	t.Setenv("INNER", "expanded twice")
	for value, expected := range map[string]string{
		"a{b}c": "a{b}c", "{abc}": "{abc}", "}{": "}{", "x{y.z}1": "x{y.z}1", `a\{b}`: `a\{b}`, `{"a":{"b":"c.d"}}`: `{"a":{"b":"c.d"}}`,
		`\{host}`: "{host}", `\{env.OUTER\}`: "{env.OUTER}",
		"Bearer {env.OUTER}": "Bearer {env.INNER}{host}", "{file." + path + "}": "{env.OUTER}", "a{env.INNER}b": "aexpanded twiceb",
	} {
		config, err := resolveJSON(t, `{"store":"memory","upstreams":[{"name":"a","url":"https://a.test","issuer":"https://i.test","client_id":"a","client_secret":`+strconv.Quote(value)+`}]}`)
		if err != nil {
			t.Errorf("%s: %v", value, err)
			continue
		}
		secret, err := config.Upstreams[0].ClientSecret()
		if err != nil || secret != expected {
			t.Errorf("%s expands to %q (%v), expected %q", value, secret, err, expected)
		}
	}
}

func TestResolveExpandsACopyAndKeepsDocumentedBraces(t *testing.T) {
	t.Setenv("ORIGIN", "https://app.test")
	const text = `{"store":"memory","return_origins":["{env.ORIGIN}"],
		"browser_user":{"app":{"url":"{env.ORIGIN}/whoami","sign_in_url":"{env.ORIGIN}/in?next={return_url}"}},
		"upstreams":[{"name":"a","url":"https://a.test","metadata_issuer":"https://i.test/{tenantid}/v2.0","client_document":"{env.ORIGIN}/client.json",
		"authorize_params":{"claims":["{\"id_token\":{\"acr\":{},\"aud\":\"{env.ORIGIN}\"}}"]}}]}`
	var config caddymodule.Config
	if err := json.Unmarshal([]byte(text), &config); err != nil {
		t.Fatal(err)
	}
	before, _ := json.Marshal(config)
	resolved, err := config.Resolve()
	if err != nil {
		t.Fatal(err)
	}
	resolved.AgentUser = nil
	actual, _ := json.Marshal(resolved)
	if expected := strings.ReplaceAll(string(before), "{env.ORIGIN}", "https://app.test"); string(actual) != expected {
		t.Errorf("resolved to %s, expected %s", actual, expected)
	}
	after, _ := json.Marshal(config)
	if string(after) != string(before) {
		t.Errorf("Resolve modified its receiver: %s", after)
	}
}

func TestHeaderValueRejectsUnexpandedPlaceholders(t *testing.T) {
	t.Setenv("GATEWAY_KEY", "{key}")
	for _, setting := range []string{"header", "issuer_header"} {
		buildJSON := func(value string) string {
			return `{"store":"memory","upstreams":[{"name":"a","url":"https://a.test","issuer":"https://i.test","` +
				setting + `s":[{"name":"X-A","value":` + strconv.Quote(value) + `}]}]}`
		}
		for _, value := range []string{"${GATEWAY_KEY}", "{user}", "{remote_ip}", "a{evn.KEY}b", "s3cr3t{s3cr3t}s3cr3t"} {
			_, jsonErr := resolveJSON(t, buildJSON(value))
			_, caddyfileErr := adaptCaddyfile("{\nmcp_sidecar {\nstore memory\nupstream a https://a.test {\nissuer https://i.test\n" + setting + " X-A " + value + "\n}\n}\n}\n")
			for _, err := range []error{jsonErr, caddyfileErr} {
				if err == nil || !strings.Contains(err.Error(), "upstream a "+setting+": a placeholder in the value is not expanded") ||
					strings.Contains(err.Error(), value) || strings.Contains(err.Error(), "s3cr3t") {
					t.Errorf("%s %s: error = %v, expected a placeholder error that omits the value", setting, value, err)
				}
			}
		}
		for value, expected := range map[string]string{
			`\{user}`: "{user}", `$\{GATEWAY_KEY}`: "${GATEWAY_KEY}", `a\{evn.KEY\}b`: "a{evn.KEY}b", "}{": "}{", "{}": "{}",
			`{"a":{"b":"c.d"},"e":[{}]}`: `{"a":{"b":"c.d"},"e":[{}]}`, `{ "key": "{env.GATEWAY_KEY}" }`: `{ "key": "{key}" }`,
		} {
			config, err := resolveJSON(t, buildJSON(value))
			if err != nil {
				t.Errorf("%s %s: %v", setting, value, err)
				continue
			}
			actual, err := slices.Concat(config.Upstreams[0].Headers, config.Upstreams[0].IssuerHeaders)[0].GetValue()
			if err != nil || actual != expected {
				t.Errorf("%s %s expands to %q (%v), expected %q", setting, value, actual, err, expected)
			}
		}
	}
}
