// Loaded before every Node program of these tests. It terminates a program that would dial
// or listen anywhere but on 127.0.0.1 or a Unix socket, such as to send telemetry.
import net from "node:net";

function restrictToLoopback(prototype, method) {
  const original = prototype[method];
  prototype[method] = function (...args) {
    const [first, second] = args.flat(); // net.connect passes its arguments as one array
    const { path, host } =
      typeof first === "object" ? first : Number.isNaN(Number(first)) ? { path: first } : { host: second };
    if (!path && host !== "127.0.0.1") {
      console.error(new Error(`${method} beyond loopback: ${host}`));
      process.exit(1);
    }
    return original.apply(this, args);
  };
}

restrictToLoopback(net.Socket.prototype, "connect");
restrictToLoopback(net.Server.prototype, "listen");
