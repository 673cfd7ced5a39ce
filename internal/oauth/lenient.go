package oauth

import (
	"bytes"
	"encoding/json"
	"errors"
	"math"
	"strconv"
	"strings"
)

// decodeObject decodes body, and reports whether it is a JSON object. A field of the wrong
// type is left empty, and does not invalidate the rest of the document.
func decodeObject[T any](body []byte) (value T, isObject bool) {
	body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff")))
	err := json.Unmarshal(body, &value)
	_, wrongType := errors.AsType[*json.UnmarshalTypeError](err)
	return value, (err == nil || wrongType) && body[0] == '{'
}

// A LenientList is a JSON array of strings, or one space-separated string.
type LenientList []string

// UnmarshalJSON never fails: anything else is a nil list.
func (l *LenientList) UnmarshalJSON(raw []byte) error {
	var text string
	err := json.Unmarshal(raw, &text)
	if err == nil && string(raw) != "null" {
		*l = strings.Fields(text)
	} else if err := json.Unmarshal(raw, (*[]string)(l)); err != nil {
		*l = nil
	}
	return nil
}

// A LenientBool is a JSON boolean, quoted or not.
type LenientBool bool

// UnmarshalJSON never fails: anything else is false.
func (b *LenientBool) UnmarshalJSON(raw []byte) error {
	*b = LenientBool(strings.EqualFold(strings.Trim(string(raw), `"`), "true"))
	return nil
}

// lenientSeconds is a positive JSON number, quoted or not. Anything else is zero.
type lenientSeconds int64

// maxSeconds is later than any real date, and still fits a time.Duration.
const maxSeconds = 1 << 33

func (s *lenientSeconds) UnmarshalJSON(raw []byte) error {
	*s = parseSeconds(strings.Trim(string(raw), `" `))
	return nil
}

func parseSeconds(text string) lenientSeconds {
	if n, err := strconv.ParseFloat(text, 64); err == nil && n > 0 {
		return lenientSeconds(min(math.Ceil(n), maxSeconds))
	}
	return 0
}
