package grantbroker_test

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	defaultIssuerURL     = "https://login.test"
	serverURL            = "https://mcp.test/mcp"
	resourceMetadataPath = "/.well-known/oauth-protected-resource/mcp"
	issuerMetadataPath   = "/.well-known/oauth-authorization-server"
)

// A modelIssuer rotates strictly: a refresh token works once, and its reuse revokes the family.
// It also models the MCP server. Unlike the issuer of the black-box tests, it records which
// replica presented each token, and whether that replica received the reply.
type modelIssuer struct {
	url               string        // the issuer that the server names
	pathPrefix        string        // of the token and registration endpoints
	unknownPathStatus int           // the status at those endpoints' paths without pathPrefix
	tokenTTL          time.Duration // zero omits expires_in
	gracePeriod       time.Duration // during which the last redeemed token gets the same reply
	secretTTL         time.Duration // of a registered client
	cacheControl      string        // the metadata's Cache-Control
	rejectsUser       func(user string) bool

	families       []*tokenFamily
	secretExpiries []time.Time // by client id
	requests       []receivedRequest
	// onReuse is called when a redeemed token is presented again, and onRotation when one is redeemed.
	onReuse, onRotation func(token, *simulatedRequest)
}

type receivedRequest struct {
	*simulatedRequest
	arrivedAt time.Time
}

// A tokenFamily is the tokens of one consent. Each generation replaces the previous one.
type tokenFamily struct {
	user                 string
	issuances            []receivedRequest // by generation: the last request that got it, and when it was first issued
	firstValidGeneration int               // earlier access tokens were invalidated
	revoked              bool
}

type token struct{ family, generation int }

var tokenPattern = regexp.MustCompile(`(?:access|refresh)\.(\d+)\.(\d+)`)

func parseToken(text string) (t token, found bool) {
	match := tokenPattern.FindStringSubmatch(text)
	if match == nil {
		return t, false
	}
	t.family, _ = strconv.Atoi(match[1])
	t.generation, _ = strconv.Atoi(match[2])
	return t, true
}

// acceptsToken is the MCP server's check.
func (i *modelIssuer) acceptsToken(t token) bool {
	family := i.families[t.family]
	expired := i.tokenTTL > 0 && time.Since(family.issuances[t.generation].arrivedAt) >= i.tokenTTL
	return !family.revoked && !expired && t.generation >= family.firstValidGeneration && (i.rejectsUser == nil || !i.rejectsUser(family.user))
}

// invalidateAccessTokens invalidates every access token. Refresh tokens remain valid.
func (i *modelIssuer) invalidateAccessTokens() {
	for _, family := range i.families {
		family.firstValidGeneration = len(family.issuances)
	}
}

// listArrivalTimes returns when each matching request reached the issuer.
func (env *testEnvironment) listArrivalTimes(matches func(*simulatedRequest) bool) (times []time.Time) {
	env.mu.Lock()
	defer env.mu.Unlock()
	for _, r := range env.issuer.requests {
		if matches(r.simulatedRequest) {
			times = append(times, r.arrivedAt)
		}
	}
	return times
}

func (env *testEnvironment) countRefreshes() int {
	return len(env.listArrivalTimes(matchOperation(opRefresh)))
}

func matchKey(path string) func(*simulatedRequest) bool {
	return func(request *simulatedRequest) bool { return request.key == path }
}

func newChallengeHeader() http.Header {
	return http.Header{"Www-Authenticate": {`Bearer resource_metadata="https://mcp.test` + resourceMetadataPath + `"`}}
}

type reply struct {
	status int
	body   string
	header http.Header
}

func newErrorReply(code string) *reply {
	return &reply{status: http.StatusBadRequest, body: fmt.Sprintf(`{"error":%q}`, code)}
}

func newRetryAfterReply(status, seconds int) *reply {
	return &reply{status: status, header: http.Header{"Retry-After": {strconv.Itoa(seconds)}}}
}

func (i *modelIssuer) serveRequest(request *simulatedRequest, host string, form url.Values) *reply {
	switch request.key {
	case resourceMetadataPath:
		return i.newMetadataReply(`{"resource":"` + serverURL + `","authorization_servers":["` + i.url + `"]}`)
	case issuerMetadataPath:
		return i.newMetadataReply(fmt.Sprintf(`{"issuer":"https://%[1]s","authorization_endpoint":"https://%[1]s/authorize",
			"token_endpoint":"https://%[1]s%[2]s/token","registration_endpoint":"https://%[1]s%[2]s/register",
			"revocation_endpoint":"https://%[1]s/revoke","code_challenge_methods_supported":["S256"],
			"token_endpoint_auth_methods_supported":["client_secret_post"]}`, host, i.pathPrefix))
	case i.pathPrefix + "/register":
		return i.registerClient()
	case i.pathPrefix + "/token":
		return i.serveTokenRequest(request, form)
	case "/register", "/token":
		return &reply{status: i.unknownPathStatus}
	case "/revoke":
		presented, _ := parseToken(form.Get("token"))
		i.families[presented.family].revoked = true
		return &reply{status: http.StatusOK}
	}
	return &reply{status: http.StatusUnauthorized, header: newChallengeHeader()}
}

func (i *modelIssuer) newMetadataReply(body string) *reply {
	return &reply{http.StatusOK, body, http.Header{"Cache-Control": {i.cacheControl}}}
}

func (i *modelIssuer) registerClient() *reply {
	expiry := time.Unix(0, 0)
	if i.secretTTL > 0 {
		expiry = time.Now().Add(i.secretTTL)
	}
	i.secretExpiries = append(i.secretExpiries, expiry)
	return &reply{status: http.StatusCreated,
		body: fmt.Sprintf(`{"client_id":"%d","client_secret":"secret","client_secret_expires_at":%d}`, len(i.secretExpiries)-1, expiry.Unix())}
}

func (i *modelIssuer) serveTokenRequest(request *simulatedRequest, form url.Values) *reply {
	if client, _ := strconv.Atoi(form.Get("client_id")); i.secretTTL > 0 && time.Now().After(i.secretExpiries[client]) {
		return newErrorReply("invalid_client")
	}
	if request.operation != opRefresh && form.Has("refresh_token") {
		return newErrorReply("invalid_grant")
	}
	if request.operation != opRefresh {
		i.families = append(i.families, &tokenFamily{user: form.Get("code"), issuances: []receivedRequest{{request, time.Now()}}})
		return i.newTokenReply(token{len(i.families) - 1, 0})
	}
	presented, _ := parseToken(form.Get("refresh_token"))
	family := i.families[presented.family]
	switch latest := len(family.issuances) - 1; {
	case family.revoked:
	case presented.generation == latest:
		family.issuances = append(family.issuances, receivedRequest{request, time.Now()})
		if i.onRotation != nil {
			i.onRotation(presented, request)
		}
	default:
		if i.onReuse != nil {
			i.onReuse(presented, request)
		}
		family.revoked = presented.generation < latest-1 || time.Since(family.issuances[latest].arrivedAt) >= i.gracePeriod
		if !family.revoked && request.err == nil {
			family.issuances[latest].simulatedRequest = request
		}
	}
	if family.revoked {
		return newErrorReply("invalid_grant")
	}
	return i.newTokenReply(token{presented.family, presented.generation + 1})
}

func (i *modelIssuer) newTokenReply(t token) *reply {
	body := fmt.Sprintf(`{"access_token":"access.%[1]d.%[2]d","refresh_token":"refresh.%[1]d.%[2]d"`, t.family, t.generation)
	if i.tokenTTL > 0 {
		body += fmt.Sprintf(`,"expires_in":%d`, i.tokenTTL/time.Second)
	}
	return &reply{status: http.StatusOK, body: body + "}"}
}

// An issuerTransport is one replica's connection to the issuer and the server.
type issuerTransport struct{ *replica }

func (transport issuerTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	i, request := &transport.env.issuer, &simulatedRequest{operation: opOtherHTTP, key: req.URL.Path}
	_ = req.ParseForm()
	if presented, wasIssued := parseToken(req.Form.Get("refresh_token")); wasIssued { // a probe of the client sends a token that was never issued
		request.operation = opRefresh
		transport.env.withLock(func() { request.user = i.families[presented.family].user })
	}
	var response *reply
	err := transport.sendRequest(req.Context(), request, func(request *simulatedRequest) {
		i.requests = append(i.requests, receivedRequest{request, time.Now()})
		if request.fault.reply == nil || request.fault.takesEffect {
			response = i.serveRequest(request, req.URL.Host, req.Form)
		}
		if request.fault.reply != nil {
			response = request.fault.reply
		}
	})
	if err != nil {
		return nil, err
	}
	return &http.Response{StatusCode: response.status, Header: response.header, Body: io.NopCloser(strings.NewReader(response.body)), Request: req}, nil
}
