package dialguard

import (
	"net/netip"
	"slices"
	"strings"
)

// An addressClass is the scope of an IP address, relative to the operator's network.
type addressClass string

const (
	classPublic    addressClass = "public"
	classPrivate   addressClass = "private"
	classLoopback  addressClass = "loopback"
	classLinkLocal addressClass = "link-local or reserved"
)

var (
	// Cloud metadata services outside 169.254/16, and ranges that have no host.
	reservedPrefixes = parsePrefixes("100.100.100.200/32", "168.63.129.16/32", "192.0.0.0/24", "fd00:ec2::/64",
		"0.0.0.0/8", "240.0.0.0/4", "::/96", "2001::/32")
	// Ranges that networks use as private although netip does not classify them as private.
	extraPrivatePrefixes = parsePrefixes("100.64.0.0/10", "198.18.0.0/15", "fec0::/10", "64:ff9b:1::/48")
	nat64Prefix          = netip.MustParsePrefix("64:ff9b::/96")
	sixToFourPrefix      = netip.MustParsePrefix("2002::/16")
)

func classifyAddress(ip netip.Addr) addressClass {
	ip = ip.WithZone("").Unmap()
	raw := ip.As16()
	switch {
	case nat64Prefix.Contains(ip):
		return classifyAddress(netip.AddrFrom4([4]byte(raw[12:])))
	case sixToFourPrefix.Contains(ip):
		return classifyAddress(netip.AddrFrom4([4]byte(raw[2:])))
	case ip.IsLoopback():
		return classLoopback
	case !ip.IsGlobalUnicast(), containsAddress(reservedPrefixes, ip):
		return classLinkLocal
	case ip.IsPrivate(), containsAddress(extraPrivatePrefixes, ip):
		return classPrivate
	}
	return classPublic
}

// classifyLiteralHost classifies a host that needs no resolver.
func classifyLiteralHost(host string) (class addressClass, isLiteral bool) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return classifyAddress(ip), true
	}
	if strings.EqualFold(strings.TrimSuffix(host, "."), "localhost") {
		return classLoopback, true
	}
	return "", false
}

// IsLoopback reports whether host is localhost or a loopback address.
func IsLoopback(host string) bool {
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip.IsLoopback()
	}
	return strings.EqualFold(host, "localhost")
}

func parsePrefixes(texts ...string) (prefixes []netip.Prefix) {
	for _, text := range texts {
		prefixes = append(prefixes, netip.MustParsePrefix(text))
	}
	return prefixes
}

func containsAddress(prefixes []netip.Prefix, ip netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Contains(ip) })
}
