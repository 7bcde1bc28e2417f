-- The tables of the SQL suite and of the random queries. MySQL runs this file as it is, and the tests read it.
CREATE TABLE n (
    id INT PRIMARY KEY, ti TINYINT, i INT, bi BIGINT, ui INT UNSIGNED, ub BIGINT UNSIGNED,
    de DECIMAL(10,2), df DECIMAL(20,6), dw DECIMAL(50,10), fl FLOAT, db DOUBLE, g INT NOT NULL
);
INSERT INTO n VALUES
    (1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1),
    (2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1),
    (3, -1, -1, -1, 2, 2, -1, -1, -1, -1, -1, 2),
    (4, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 2),
    (5, 127, 2147483647, 9223372036854775807, 4294967295, 18446744073709551615, 99999999.99, 99999999999999.999999,
        9999999999999999999999999999999999999999.9999999999, 65504, 123456789.125, 3),
    (6, -128, -2147483648, -9223372036854775808, 7, 9223372036854775808, -99999999.99, -12345678901234.567891,
        -1234567890123456789012345678901234567890.0123456789, -1024.5, -98765.4321, 3),
    (7, 2, 7, 9007199254740993, 3, 9007199254740992, 2.5, 0.000005, 0.0000000001, 2.5, 2.5, 1),
    (8, 3, -7, 10, 10, 10, -2.5, 3.333333, 2.5, 0.25, 3.5, 2),
    (9, 7, 10, NULL, 100, 3, 0.05, -0.5, NULL, -0.5, 0.1, 1),
    (10, NULL, 100, 3, NULL, 7, 10.10, 1.005, 100, 1.5, -2.5, 4),
    (11, 2, 2, 2, 2, NULL, 1.15, NULL, -0.55, NULL, 0.001, 2),
    (12, 10, NULL, -3, 1, 100, NULL, 12345.678, 1234567890.5, 100, NULL, 1);

CREATE TABLE s (
    id INT PRIMARY KEY,
    b VARCHAR(40), plain VARCHAR(40), gc VARCHAR(40) COLLATE utf8mb4_general_ci,
    uc VARCHAR(40) COLLATE utf8mb4_unicode_ci, ai VARCHAR(40) COLLATE utf8mb4_0900_ai_ci,
    nb VARCHAR(40) COLLATE utf8mb4_0900_bin, vb VARBINARY(40), num VARCHAR(40), zh VARCHAR(40) COLLATE gbk_chinese_ci,
    g INT NOT NULL
);
INSERT INTO s VALUES
    (1, 'a', 'a', 'a', 'a', 'a', 'a', 'a', '1', 'a', 1),
    (2, 'a ', 'b', 'a ', 'a ', 'a ', 'a ', 'a ', '1.5', 'A ', 1),
    (3, 'A', 'A', 'A', 'A', 'A', 'A', 'A', '-2', '中文', 2),
    (4, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 2),
    (5, '', '', '', '', '', '', '', '', '', 3),
    (6, ' ', 'a', ' ', ' ', ' ', ' ', ' ', ' 7', '汉字', 3),
    (7, 'à', 'à', 'À', 'á', 'Ä', 'à', 'à', '1e2', '啊', 1),
    (8, 'ß', 'ß', 'ß', 'ß', 'ß', 'ß', 'ss', '12abc', 'b', 2),
    (9, 'ss', 'ss', 'ss', 'SS', 'ss', 'ss', 's', 'abc', '中', 1),
    (10, 'a b', 'a,b,c', 's', 'a b', 'A B', 'a b', 'a,b', '0', 'B', 4),
    (11, '😀', '中文', '😀', '😀', '😀', '😀', 'b', '010', '字', 2),
    (12, 'a%_c', 'a_c', '😃', '😃', '😃', 'A%', 'a%', '.5', NULL, 1),
    (13, 'www.Example.com  ', 'www.example.com', 'Résumé', 'resume', 'RESUME', 'b ', 'B', '3.000', '啊', 4),
    (14, 'b', ' lead', 'resume ', 'Æ', 'ae', 'b', 'ab', '-0.25x', 'Z', 3);

CREATE TABLE d (
    id INT PRIMARY KEY, da DATE, dt DATETIME, dm DATETIME(6), ts TIMESTAMP(3) NULL, tm TIME, tf TIME(3), y YEAR,
    txt VARCHAR(40), g INT NOT NULL
);
INSERT INTO d VALUES
    (1, '2024-02-29', '2024-02-29 00:00:00', '2024-02-29 13:05:09.250000', '2024-02-29 13:05:09.250', '13:05:09',
        '13:05:09.250', 2024, '2024-02-29', 1),
    (2, '2023-12-31', '2023-12-31 23:59:59', '2023-12-31 23:59:59.999999', '2023-12-31 23:59:59.999', '23:59:59',
        '23:59:59.999', 2023, '2023-12-31 23:59:59', 1),
    (3, '2024-01-01', '2024-01-01 12:00:00', '2024-01-01 00:00:00.000001', '2024-01-01 00:00:00.000', '00:00:00',
        '00:00:00.001', 2000, '2024-1-1', 2),
    (4, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 2),
    (5, '9999-12-31', '9999-12-30 23:59:59', '9998-12-31 23:59:59.500000', '2038-01-18 03:14:07.000', '838:59:59',
        '100:00:00.500', 2155, '2021-01-03 04:05:06.789', 3),
    (6, '1000-01-01', '1000-01-01 00:00:01', '1582-10-10 01:02:03.040506', '1970-01-02 00:00:01.000', '-838:59:59',
        '-01:02:03.500', 1901, '20200229', 3),
    (7, '1970-01-01', '1969-12-31 23:59:59', '1969-12-31 23:59:59.500000', '2001-09-09 01:46:40.500', '-00:00:01',
        '-00:00:00.250', 1970, '1999/12/31 08:30', 1),
    (8, '2021-01-03', '2021-01-03 01:02:03', '2020-12-31 12:30:00.123456', '2021-03-14 07:30:00.000', '01:02:03',
        '12:00:00.000', 1999, '2024-01-31T10:00:00', 2),
    (9, '2024-01-31', '2024-03-31 18:45:00', '2024-01-31 00:00:00.000000', '2021-11-07 12:00:00.000', '24:00:00',
        NULL, 2024, '2024-02-29 13:05:09.250000', 1),
    (10, '2024-02-29', '2018-12-31 06:00:00', NULL, '2024-02-29 00:00:00.000', '13:05:09', '13:05:09.000', NULL,
        '2000-02-29', 4);

CREATE TABLE x (
    id INT PRIMARY KEY, e ENUM('small','medium','large','2'), st SET('red','green','blue'), bt BIT(8), j JSON,
    g INT NOT NULL, twice BIGINT AS (id * 2 + g) VIRTUAL, label VARCHAR(20) AS (concat(e, '-', g)) VIRTUAL
);
INSERT INTO x (id, e, st, bt, j, g) VALUES
    (1, 'small', 'red', 0, '{"a": 1, "b": "x", "c": [1, 2, {"d": null}]}', 1),
    (2, 'large', 'red,blue', 1, '{"a": 2.5, "b": "X ", "c": []}', 1),
    (3, 'medium', '', 255, '[1, "two", 3.0, true]', 2),
    (4, NULL, NULL, NULL, NULL, 2),
    (5, '2', 'green', 65, 'null', 3),
    (6, 'small', 'red,green,blue', 2, '"text"', 3),
    (7, 'large', 'blue', 1, '{"a": "1", "b": "é\\"q", "c": {"d": 7}}', 1),
    (8, 'medium', 'green', 128, '{"a": -3, "b": true, "k y": 18446744073709551615}', 2),
    (9, 'small', 'red', 7, '42', 4),
    (10, 'large', 'green,blue', 3, '{"a": 1.0, "b": "x"}', 1);

-- Every stored column side by side, for the random queries.
CREATE TABLE w AS SELECT n.*, b, plain, gc, uc, ai, nb, vb, num, zh, da, dt, dm, ts, tm, tf, y, txt, e, st, bt, j
    FROM n LEFT JOIN s USING (id) LEFT JOIN d USING (id) LEFT JOIN x USING (id);
