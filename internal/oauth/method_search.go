package oauth

import (
	"net/http"
	"net/url"
	"slices"
)

// ListMethods returns the methods by which c could send its secret, its own method first. The
// order is a cycle, so a search that resumes at any method reaches the others. allowNone adds
// sending no secret, for an issuer that gives one to a public client.
func (c Client) ListMethods(allowNone bool) []Method {
	methods := []Method{MethodPost, MethodBasic, MethodBasicUnescaped, MethodBasicWithID}
	if allowNone {
		methods = append(methods, MethodNone)
	}
	index := slices.Index(methods, c.Method)
	if c.Secret == "" || index < 0 {
		return []Method{c.Method}
	}
	methods = slices.Concat(methods[index:], methods[:index])
	if credentials := c.ID + string(c.Secret); c.Method != MethodBasicUnescaped && url.QueryEscape(credentials) == credentials {
		methods = slices.DeleteFunc(methods, func(m Method) bool { return m == MethodBasicUnescaped }) // the same bytes as Basic
	}
	return methods
}

// SearchMethods calls send with each of methods in turn, for as long as the issuer's error
// may be about client authentication. It returns the method of the last call and that call's
// error or, if every method was rejected, an empty method and the first error.
//
// send must not carry a refresh token, which may be sent only once.
func SearchMethods(client Client, methods []Method, send func(Client) error) (Method, error) {
	var firstErr error
	for _, method := range methods {
		client.Method = method
		err := send(client)
		if err == nil || !mayRejectMethod(AsError(err)) {
			return method, err
		}
		if firstErr == nil {
			firstErr = err
		}
	}
	return "", firstErr
}

// mayRejectMethod includes invalid_request, the error of an issuer that requires client_id
// in the form, or finds two methods in one request.
func mayRejectMethod(e *Error) bool {
	return e.Kind == KindInvalidClient || e.Kind == KindRejected && e.Code == "invalid_request" || e.Code == "" && e.Status == http.StatusUnauthorized
}
