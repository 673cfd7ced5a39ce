# `docker build .` compiles in a container. `make image` compiles with this machine's
# Go and passes SOURCE=prebuilt, so it needs no registry.
ARG SOURCE=compiled

FROM --platform=$BUILDPLATFORM docker.io/library/golang:1.27 AS compiled
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=dev
RUN mkdir -p /out/tmp && cp /etc/ssl/certs/ca-certificates.crt /out/ && \
    CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -o /out/sidecar \
    -ldflags "-s -w -X github.com/mcpsidecar/mcp-sidecar/internal/cli.version=$VERSION" ./cmd/sidecar

FROM scratch AS prebuilt
COPY bin/image/ /out/

FROM ${SOURCE} AS files

FROM scratch
ARG VERSION=dev
LABEL org.opencontainers.image.title="MCP Sidecar" \
      org.opencontainers.image.source="https://github.com/mcpsidecar/mcp-sidecar" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version=$VERSION
COPY LICENSE /LICENSE
COPY --from=files /out/ca-certificates.crt /etc/ssl/certs/
COPY --from=files /out/sidecar /usr/local/bin/
COPY --from=files --chown=47113:47113 /out/tmp /tmp
# A UID that no agent image is likely to have: a process with the same UID could bind the sidecar's ports.
USER 47113:47113
ENV PATH=/usr/local/bin XDG_CONFIG_HOME=/tmp XDG_DATA_HOME=/tmp
# Every command looks for ./Caddyfile.
WORKDIR /etc/mcp-sidecar
ENTRYPOINT ["sidecar"]
CMD ["run", "--config", "/etc/mcp-sidecar/Caddyfile"]
