# One image for every Millrace process: the binary, etcd, and the few tools that they call.
ARG BUILD_BASE=docker.io/library/rust:1.95-slim-bookworm
# The verbs libraries of image/verbs.sh need Debian 13 or later.
ARG RUNTIME_BASE=docker.io/library/debian:trixie-slim

FROM ${BUILD_BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    cmake gcc libc6-dev libclang-dev libprotobuf-dev make protobuf-compiler
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package millrace && cp "${CARGO_TARGET_DIR:-target}/release/millrace" /millrace

# `make image` replaces this stage with a folder that holds a binary built on the host.
FROM scratch AS binary
COPY --from=build /millrace /millrace

FROM ${RUNTIME_BASE} AS fetch
ARG ETCD_SOURCE VERBS_SOURCE
COPY image/download.sh image/etcd.sh image/verbs.sh /
RUN apt-get update && /etcd.sh fetch /fetched/etcd && /verbs.sh /fetched/verbs

# `make image` replaces this stage with what it has fetched on the host.
FROM scratch AS fetched
COPY --from=fetch /fetched /

FROM ${RUNTIME_BASE} AS runtime
COPY --from=fetched /verbs /verbs
RUN apt-get update && apt-get install -y --no-install-recommends \
    ca-certificates iproute2 systemd-standalone-sysusers xfsprogs /verbs/*.deb
COPY --from=fetched /etcd /gathered
COPY image/gather.sh /
RUN /gather.sh /gathered && chroot /gathered /usr/bin/etcd --version

FROM scratch
COPY --from=runtime /gathered /
COPY --from=binary /millrace /usr/bin/millrace
ENV PATH=/usr/bin:/usr/sbin
USER 65534:65534
ENTRYPOINT ["millrace"]
