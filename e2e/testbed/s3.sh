#!/usr/bin/env bash
# A real S3 server for tests and the demo. Its credentials are "millrace" and "millrace-test".
#
#   s3.sh serve IP:PORT DIR            run it in the foreground, with its data in DIR
#   s3.sh rclone IP:PORT ARGUMENT...   run rclone, with the server as the remote "s3:"
set -euo pipefail
command=$1 address=$2
shift 2
if [[ $command == serve ]]; then
    MINIO_ROOT_USER=millrace MINIO_ROOT_PASSWORD=millrace-test MINIO_BROWSER=off MINIO_UPDATE=off \
        exec minio server --quiet --address "$address" --certs-dir "$1/.certificates" "$1"
fi
exec env -u AWS_CA_BUNDLE no_proxy='*' RCLONE_CONFIG=/dev/null RCLONE_CONFIG_S3_TYPE=s3 RCLONE_CONFIG_S3_PROVIDER=Minio \
    RCLONE_CONFIG_S3_ENDPOINT="http://$address" RCLONE_CONFIG_S3_ACCESS_KEY_ID=millrace \
    RCLONE_CONFIG_S3_SECRET_ACCESS_KEY=millrace-test rclone --quiet "$@"
