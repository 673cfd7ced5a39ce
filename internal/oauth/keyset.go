package oauth

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/go-jose/go-jose/v4"
)

// A KeySet is the signature keys of a JWK set (RFC 7517 section 5).
type KeySet []jose.JSONWebKey

// UnmarshalJSON skips unusable keys, as the RFC recommends.
func (s *KeySet) UnmarshalJSON(raw []byte) error {
	set, _ := decodeObject[struct {
		Keys []json.RawMessage `json:"keys"`
	}](raw)
	for _, text := range set.Keys {
		var key jose.JSONWebKey
		err := key.UnmarshalJSON(text)
		if err == nil && key.IsPublic() && key.Use != "enc" {
			*s = append(*s, key)
		}
	}
	return nil
}

// FilterByID returns the keys that a JWT with this kid may be signed by.
func (s KeySet) FilterByID(id string) KeySet {
	return slices.DeleteFunc(slices.Clone(s), func(key jose.JSONWebKey) bool { return id != "" && key.KeyID != "" && key.KeyID != id })
}

// FetchKeySet fetches a JWK set.
func (c HTTPClient) FetchKeySet(ctx context.Context, url string) (FetchResult[KeySet], error) {
	return c.fetchFirstDocument(ctx, []string{url}, func(s KeySet) *Error {
		if len(s) == 0 {
			return &Error{Kind: KindNotFound}
		}
		return nil
	})
}
