// Package refresh replaces a grant's tokens under a lease, so that a fleet of replicas spends
// each refresh token once. It assumes the strictest issuer: a refresh token works once, and
// sending it twice revokes the grant.
//
// One refresh:
//
//  1. A process runs one operation for each grant at a time ([Coordinator]).
//  2. The operation reads the row. If another replica has refreshed the grant, it is done.
//  3. It waits for a permit and for any back-off, then writes a lease by compare-and-swap.
//     Without a lease it sends nothing.
//  4. It sends one token request, and renews the lease until the reply comes. It repeats the
//     request only if that has ended with an unknown outcome.
//  5. It saves the result, for as long as that takes, and serves it from memory until then.
//
// A lease that stays unchanged for its duration is claimed, and taken over if the claim then stands
// for the lease's takeover delay with no store error. Replicas never compare clocks for this. No lease
// is claimed while the stored access token is usable.
//
// The timings depend on each other, which TestTimingInvariants checks:
//
//   - A holder renews its lease before anyone may claim it.
//   - During the takeover delay the store was available for long enough for a live holder to save,
//     even one whose write was hanging.
//   - A holder retries its save more often than an observer polls, so after an outage the
//     holder writes first.
//   - A caller outwaits a takeover.
//
// policy.go has the decisions, with no I/O. lease.go, request.go and save.go carry them out.
package refresh
