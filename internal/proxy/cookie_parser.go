package proxy

import (
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
)

// http.ParseSetCookie enforces the syntax that servers should send (RFC 6265 section 4.1).
// Load balancers send other names, values and dates, which user agents accept (section 5.2).

// A setCookie is a parsed Set-Cookie header.
type setCookie struct {
	name, value  string
	domain, path string // empty if the attribute is absent
	isExpired    bool
}

// The productions of RFC 6265 sections 5.1.1 and 5.2.2.
var (
	dateTokenPattern = regexp.MustCompile(`[^\t\x20-\x2f\x3b-\x40\x5b-\x60\x7b-\x7e]+`)
	timePattern      = regexp.MustCompile(`^(\d\d?:\d\d?:\d\d?)(?:\D|$)`)
	dayPattern       = regexp.MustCompile(`^(\d\d?)(?:\D|$)`)
	monthPattern     = regexp.MustCompile(`^(?i)(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)`)
	yearPattern      = regexp.MustCompile(`^(\d{2,4})(?:\D|$)`)
	maxAgePattern    = regexp.MustCompile(`^-?\d+$`)
)

// parseSetCookie implements RFC 6265 section 5.2. It returns false if line must be ignored.
func parseSetCookie(line string, now time.Time) (setCookie, bool) {
	pair, attributes, _ := strings.Cut(line, ";")
	name, value, hasValue := cutCookiePair(pair)
	if !hasValue || name == "" || !httpguts.ValidHeaderFieldValue(pair) {
		return setCookie{}, false
	}
	cookie := setCookie{name: name, value: value}
	var maxAge string
	for attribute := range strings.SplitSeq(attributes, ";") {
		attributeName, attributeValue, _ := cutCookiePair(attribute)
		switch strings.ToLower(attributeName) {
		case "domain":
			if attributeValue != "" {
				cookie.domain = strings.ToLower(strings.TrimPrefix(attributeValue, "."))
			}
		case "path":
			cookie.path = attributeValue
		case "max-age":
			if maxAgePattern.MatchString(attributeValue) {
				maxAge = attributeValue
			}
		case "expires":
			if expiry, ok := parseCookieDate(attributeValue); ok {
				cookie.isExpired = expiry.Before(now)
			}
		}
	}
	if maxAge != "" { // takes precedence over Expires
		seconds, _ := strconv.Atoi(maxAge) // an overflow returns the limit of the same sign
		cookie.isExpired = seconds <= 0
	}
	return cookie, true
}

func cutCookiePair(pair string) (name, value string, hasValue bool) {
	name, value, hasValue = strings.Cut(pair, "=")
	return strings.Trim(name, " \t"), strings.Trim(value, " \t"), hasValue
}

// parseCookieDate implements RFC 6265 section 5.1.1.
func parseCookieDate(text string) (time.Time, bool) {
	patterns := [...]*regexp.Regexp{timePattern, dayPattern, monthPattern, yearPattern}
	var fields [len(patterns)]string
	for _, token := range dateTokenPattern.FindAllString(text, -1) {
		for index, pattern := range patterns {
			if match := pattern.FindStringSubmatch(token); match != nil && fields[index] == "" {
				fields[index] = match[1]
				break
			}
		}
	}
	year, err := strconv.Atoi(fields[3])
	if err != nil {
		return time.Time{}, false
	}
	if year < 70 {
		year += 2000
	} else if year < 100 {
		year += 1900
	}
	date, err := time.Parse("15:4:5 2 Jan 2006", fmt.Sprintf("%s %s %s %d", fields[0], fields[1], fields[2], year))
	return date, err == nil && year >= 1601
}

// matchesTarget applies the Domain and Path attributes (RFC 6265 sections 5.1.3 and 5.1.4).
// Secure is ignored: the cookie returns only to the origin that set it.
func (c setCookie) matchesTarget(target *url.URL) bool {
	if c.domain != "" && !strings.HasSuffix("."+strings.ToLower(target.Hostname()), "."+c.domain) {
		return false
	}
	return !strings.HasPrefix(c.path, "/") || strings.HasPrefix(target.EscapedPath()+"/", strings.TrimSuffix(c.path, "/")+"/")
}
