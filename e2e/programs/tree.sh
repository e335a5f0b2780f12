#!/usr/bin/env bash
# A tree with all that a backup must keep, and a description of a tree by which two can be compared.
#
#   tree.sh make DIR       fill an empty folder
#   tree.sh describe DIR
set -euo pipefail
cd "$2"
if [[ $1 == describe ]]; then
    each() { find . "${@:2}" -print0 | LC_ALL=C sort -z | xargs -0 sh -c "$1" sh; }
    each 'stat -c "%N %f %u:%g %h %t:%T %y" "$@"'
    each 'stat -c "%n %s" "$@"; sha256sum "$@"' -type f
    each 'getfattr -h -d -m "^(user|trusted|system)\." -e hex "$@"'
    blocks=$(stat -c %b sparse)
    echo "holes are kept: $((blocks < 1024))"
    exit
fi

mkdir -p run/logs shared many 'a b+é' closed
head -c 70000001 /dev/urandom >run/model
for number in {1..200}; do seq "$number" >"many/$number"; done
echo end | dd of=sparse bs=1M seek=64 status=none
truncate -s 80M sparse
: >empty
echo odd >$'name\xff\n'
ln run/model hard
ln -s ../run/model shared/link
ln -s nowhere dangling
mkfifo fifo
mknod null c 1 3
echo secret >closed/key
chown -R 1000:2000 closed
chown -h 7:8 dangling
chmod 400 closed/key
chmod 500 closed
install -o 5 -g 6 -m 6755 /dev/null program
setfattr -n user.note -v kept run/model run
setfattr -n trusted.note -v 0x00ff empty
setfacl -m u:1000:rw,g:2000:r run/model
setfacl -m u:1000:rwx -d -m u:1000:rwx shared
touch -h -d '2001-02-03 04:05:06.123456789' dangling run/model run .
