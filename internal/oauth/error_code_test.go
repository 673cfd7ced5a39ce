package oauth

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
)

// parseErrorEverywhere returns the errors of a token reply, a registration reply and a
// callback whose error parameter is text.
func parseErrorEverywhere(text string) []*Error {
	errorReply := httpReply{status: http.StatusBadRequest, body: fmt.Appendf(nil, `{"error":%q}`, text)}
	_, tokenErr := readTokenReply("https://a.test", errorReply)
	return []*Error{AsError(tokenErr), newRegistrationError("https://a.test", errorReply), ReadCallbackError(url.Values{"error": {text}})}
}

func TestSecretInErrorCodeIsNotKept(t *testing.T) {
	for _, text := range []string{"invalid key SECRET-xyzzy", "Xyzzy", "invalid_token.xyzzy", "invalid_clientxyzzy", "timeout xyzzy", "user_denied_xyzzy"} {
		for _, err := range parseErrorEverywhere(text) {
			if strings.Contains(strings.ToLower(fmt.Sprintf("%#v", err)), "xyzzy") {
				t.Errorf("error %q gives %#v", text, err)
			}
		}
	}
}

func TestKnownErrorCodesAreShown(t *testing.T) {
	for code := range strings.FieldsSeq(`invalid_request invalid_client invalid_grant unauthorized_client unsupported_grant_type invalid_scope
		access_denied unsupported_response_type server_error temporarily_unavailable unsupported_token_type invalid_redirect_uri
		invalid_client_metadata invalid_software_statement unapproved_software_statement invalid_target invalid_resource invalid_dpop_proof
		use_dpop_nonce insufficient_scope insufficient_user_authentication invalid_authorization_details authorization_pending slow_down
		interaction_required login_required account_selection_required consent_required invalid_request_uri invalid_request_object
		request_uri_not_supported registration_not_supported bad_verification_code incorrect_client_credentials redirect_uri_mismatch
		account_inactive refresh_token_already_used bad_client_secret ratelimited admin_policy_enforced user_cancelled_authorize`) {
		for _, err := range parseErrorEverywhere(code) {
			if err.Code != code || !strings.Contains(err.Detail, code) {
				t.Errorf("error %q gives %#v", code, err)
			}
		}
	}
}

func TestUnrecognizedErrorCodeIsStillClassified(t *testing.T) {
	for text, expected := range map[string][3]Kind{
		"xyzzy":             {KindRejected, KindRejected, KindRejected},
		"xyzzy unavailable": {KindTransient, KindRejected, KindTransient},
		"xyzzy throttled":   {KindTransient, KindRejected, KindTransient},
		"user_denied_xyzzy": {KindRejected, KindRejected, KindAccessDenied},
	} {
		for index, err := range parseErrorEverywhere(text) {
			if err.Kind != expected[index] || err.Code == "" || err.Code == "invalid_request" {
				t.Errorf("error %q gives %#v, expected kind %d", text, err, expected[index])
			}
		}
	}
}
