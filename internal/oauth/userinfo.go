package oauth

import (
	"context"
	"encoding/json"
	"net/http"
)

// FetchUserInfo returns the claims about an access token's user (OpenID Connect Core
// section 5.3). It uses POST, so that the token follows no redirect.
func (c HTTPClient) FetchUserInfo(ctx context.Context, endpoint string, accessToken Secret) (map[string]json.RawMessage, error) {
	req, err := newRequest(ctx, http.MethodPost, endpoint, formContentType, nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+string(accessToken))
	r, err := c.sendRequest(req)
	if err != nil {
		return nil, err
	}
	claims, isObject := decodeObject[map[string]json.RawMessage](r.body)
	if !r.isSuccess() || !isObject {
		return nil, newError(KindRejected, "%s answered %d with no claims", RedactURL(endpoint), r.status)
	}
	return claims, nil
}
