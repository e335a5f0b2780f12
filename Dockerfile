# One image for every Millrace process: the binary, etcd, and the few tools that they call.
ARG BUILD_BASE=docker.io/library/rust:1.95-slim-bookworm
# Its rdma-core drives Broadcom's 400G cards, which that of Debian 12 does not.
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
ARG ETCD_SOURCE
COPY image/etcd.sh /
RUN apt-get update && /etcd.sh fetch /etcd

# `make image` replaces this stage with the etcd that the tests run.
FROM scratch AS etcd
COPY --from=fetch /etcd /etcd

FROM ${RUNTIME_BASE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends \
    ca-certificates ibverbs-providers iproute2 librdmacm1 xfsprogs
COPY --from=etcd /etcd /gathered
COPY image/gather.sh /
RUN /gather.sh /gathered && chroot /gathered /usr/bin/etcd --version

FROM scratch
COPY --from=runtime /gathered /
COPY --from=binary /millrace /usr/bin/millrace
ENV PATH=/usr/bin:/usr/sbin
USER 65534:65534
ENTRYPOINT ["millrace"]
