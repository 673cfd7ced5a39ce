// Package feed tells replicas of each other's consents, disconnects and imports through one row,
// so that cached grants need no periodic reads. A refresh is not announced: a replica reads the
// row anyway before it refreshes.
//
// A [Writer] announces a change as pending before it writes the grant, and as completed, with the
// row's new version, afterwards. A [Reader] polls the feed, and distrusts a cached grant:
//
//   - while its user has a pending change, so a crash between the two writes hides nothing;
//   - while it is older than a completed change, so a stale read is not cached for long;
//   - if it was read before the reader fell behind the ring buffer.
package feed
