package tests

import (
	"bytes"
	"crypto/ed25519"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// A limitFixture runs one size of one limit on a dedicated sidecar.
type limitFixture struct {
	*harness.Fleet
	user    string
	header  []string // for the agent's calls
	sidecar *harness.Sidecar
}

// ensureSidecar starts the sidecar on first use, so that a case can change the Caddyfile first.
func (fixture *limitFixture) ensureSidecar() *harness.Sidecar {
	if fixture.sidecar == nil {
		fixture.sidecar = fixture.Start()
	}
	return fixture.sidecar
}

// callTool returns the sidecar's error and connect link. Both are empty if the tool succeeded.
func (fixture *limitFixture) callTool() (rejection, link string) {
	reply := fixture.ensureSidecar().Post(fixture.user, harness.FormatToolCall("whoami"), fixture.header...)
	if strings.Contains(reply.Body, `"text":"`+fixture.user+`"`) {
		return "", ""
	}
	var response struct {
		Result struct {
			Meta map[string]servers.ErrorDetails `json:"_meta"`
		}
	}
	_ = json.Unmarshal([]byte(reply.Body), &response) // any other body has no link
	return reply.Reason() + ": " + reply.Body, response.Result.Meta["mcp-sidecar/error"].ConnectURL
}

// connectAndCall connects a new user and calls the tool. It returns the first error message.
func (fixture *limitFixture) connectAndCall() string {
	rejection, link := fixture.callTool()
	if link == "" {
		return rejection
	}
	pageError := formatPageError(fixture.Open(servers.NewBrowser(fixture.user), link))
	if pageError != "" {
		return pageError
	}
	rejection, _ = fixture.callTool()
	return rejection
}

func formatPageError(page servers.Page) string {
	if page.Status == http.StatusOK {
		return ""
	}
	_, text, _ := strings.Cut(page.Body, "<main>")
	return fmt.Sprint(page.Status, " ", page.Header.Get("X-Sidecar-Error"), ": ", text)
}

// checkScopeCount returns an error message unless the user's grant has the expected number of scopes.
func (fixture *limitFixture) checkScopeCount(expected int) string {
	actual := len(fixture.ensureSidecar().GetConnection(fixture.user, "notes").Scopes)
	if actual != expected {
		return fmt.Sprint(actual, " scopes were granted")
	}
	return ""
}

// getSystemMemory returns the bytes that the sidecar has obtained from the OS, which never decrease.
func (fixture *limitFixture) getSystemMemory() float64 {
	found := regexp.MustCompile(`\ngo_memstats_sys_bytes (\S+)`).FindStringSubmatch(fixture.ensureSidecar().FetchMetrics())
	return harness.Must(strconv.ParseFloat(found[1], 64))(fixture.T)
}

// configureJWT configures `agent_user jwt`, and returns the user's JWT, within two bytes of size.
func (fixture *limitFixture) configureJWT(size int) string {
	public, strippedHeaders, _ := ed25519.GenerateKey(nil) // fails only with a reader
	keys := harness.Must(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: public}}}))(fixture.T)
	fixture.Upstreams += fmt.Sprintf("agent_user jwt {\nissuer login\naudience agent\nkeys %s\n}\n", harness.WriteFile(fixture.T, "keys.json", string(keys)))
	signer := harness.Must(jose.NewSigner(jose.SigningKey{Algorithm: jose.EdDSA, Key: strippedHeaders}, nil))(fixture.T)
	sign := func(padding int) string {
		return harness.Must(jwt.Signed(signer).Claims(jwt.Claims{Issuer: "login", Audience: jwt.Audience{"agent"}, Subject: fixture.user,
			Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour)), ID: "x" + strings.Repeat("x", padding)}).Serialize())(fixture.T)
	}
	return sign((size - len(sign(0))) * 3 / 4)
}

// padBody pads a response with spaces to size bytes, or until the client stops reading.
func padBody(size int) servers.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		reply := httptest.NewRecorder()
		next.ServeHTTP(reply, r)
		maps.Copy(w.Header(), reply.Header())
		w.WriteHeader(reply.Code)
		spaces := bytes.Repeat([]byte(" "), 64*kib)
		for sent, err := w.Write(reply.Body.Bytes()); sent < size && err == nil; sent += len(spaces) {
			_, err = w.Write(spaces[:min(len(spaces), size-sent)])
		}
	}
}

func padHeader(size int) servers.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		w.Header().Set("Padding", strings.Repeat("x", size))
		next.ServeHTTP(w, r)
	}
}

func generateScopes(n int) (scopes []string) {
	for i := range n {
		scopes = append(scopes, fmt.Sprint("s", i))
	}
	return scopes
}
