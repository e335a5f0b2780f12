#!/usr/bin/env bash
# An S3 server at IP:9100 that takes a Kubernetes cluster's ServiceAccount tokens, in the foreground.
#
#   identity.sh IP DIR    DIR holds "discovery" and "keys", the cluster's two OpenID documents
set -euo pipefail
sed -i "s|\"jwks_uri\":\"[^\"]*\"|\"jwks_uri\":\"http://$1:9101/keys\"|" "$2/discovery"
setpriv --pdeathsig KILL busybox httpd -f -p "$1:9101" -h "$2" &
MINIO_IDENTITY_OPENID_CONFIG_URL=http://$1:9101/discovery MINIO_IDENTITY_OPENID_CLIENT_ID=sts.amazonaws.com \
    MINIO_IDENTITY_OPENID_ROLE_POLICY=readwrite exec "$(dirname "$0")/s3.sh" serve "$1:9100" "$2/s3"
