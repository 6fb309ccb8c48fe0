#!/bin/sh
# Usage: postgres.sh BIN. Runs a parallel hash join whose table needs more than 64 MiB of /dev/shm.
set -eu
bin=$1 data=$(mktemp -d)
cd /
trap '"$bin/pg_ctl" -D "$data" -s -m fast stop; rm -r "$data"' EXIT
"$bin/initdb" -D "$data" --no-sync -A trust --no-locale >/dev/null
"$bin/pg_ctl" -D "$data" -s -l "$data/log" -o "-k $data -h '' -F" start
"$bin/psql" -h "$data" -qAt -v ON_ERROR_STOP=1 postgres <<'SQL'
create unlogged table wide as select n, repeat('x', 1000) as padding from generate_series(1, 90000) n;
analyze wide;
set work_mem = '512MB';
set parallel_setup_cost = 0;
set enable_mergejoin = off;
explain (costs off) select count(*) from wide a join wide b using (n) where a.padding <= b.padding;
select count(*) from wide a join wide b using (n) where a.padding <= b.padding;
SQL
