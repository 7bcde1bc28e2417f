#!/bin/sh
# Writes the weight tables beside this script, from a MySQL server's WEIGHT_STRING().
# The arguments go to the `mysql` client: weights.sh --socket=/path/to/mysql.sock --user=root
#
# A table has a line for each code point from 0: its sort key in hex, or `+` if that is the key before it
# with 1 added to the last byte. The CASE holds where TiDB differs: its GBK has the euro sign and the two-byte
# characters of GB 18030-2000, and it weighs a backslash as itself.
set -eu
cd "$(dirname "$0")"
for table in utf8mb4_general_ci:65535 utf8mb4_unicode_ci:65535 utf8mb4_0900_ai_ci:183968 gbk_bin:65535 gbk_chinese_ci:65535; do
    collation=${table%:*}
    mysql "$@" --batch --skip-column-names --execute "
        SET cte_max_recursion_depth = 200000;
        WITH RECURSIVE points (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM points WHERE n < ${table#*:}),
        letters AS (SELECT n, CHAR(IF(n BETWEEN 55296 AND 57343, 63, n) USING utf32) AS c FROM points),
        weights AS (
            SELECT n, CASE
                WHEN '$collation' = 'gbk_chinese_ci' AND n = 92 THEN '5C'
                WHEN '$collation' = 'gbk_bin' AND n = 8364 THEN '80'
                WHEN '$collation' = 'gbk_bin' AND n NOT BETWEEN 57344 AND 63743 AND n <> 7743
                    AND LENGTH(CONVERT(c USING gb18030)) = 2 THEN HEX(CONVERT(c USING gb18030))
                ELSE LEFT(HEX(WEIGHT_STRING(CONVERT(c USING ${collation%%_*}) COLLATE $collation)), 32)
            END AS w FROM letters),
        pairs AS (SELECT n, w, LAG(w) OVER (ORDER BY n) AS p FROM weights)
        SELECT IF(w <> '' AND w = CONCAT(LEFT(p, LENGTH(p) - 2), LPAD(CONV(CONV(RIGHT(p, 2), 16, 10) + 1, 10, 16), 2, '0'))
            AND RIGHT(p, 2) <> 'FF', '+', w)
        FROM pairs ORDER BY n" | zstd -19 --quiet --force -o "$collation.zst"
done
