// The suite runs this as its client. It posts the scenario to the Go test that started the suite,
// and exits when that test has run it.
await fetch(process.env.DRIVER_URL, {
  method: "POST",
  body: JSON.stringify({
    url: process.argv.at(-1),
    revision: process.env.MCP_CONFORMANCE_PROTOCOL_VERSION,
    context: JSON.parse(process.env.MCP_CONFORMANCE_CONTEXT ?? "{}"),
  }),
});
