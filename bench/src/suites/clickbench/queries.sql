SELECT count(*) FROM hits;
SELECT count(*) FROM hits WHERE AdvEngineID <> 0;
SELECT sum(AdvEngineID), count(*), avg(ResolutionWidth) FROM hits;
SELECT avg(UserID) FROM hits;
SELECT count(DISTINCT UserID) FROM hits;
SELECT count(DISTINCT SearchPhrase) FROM hits;
SELECT min(EventDate), max(EventDate) FROM hits;
SELECT AdvEngineID, count(*) AS n FROM hits WHERE AdvEngineID <> 0 GROUP BY AdvEngineID ORDER BY n DESC, AdvEngineID;
SELECT RegionID, count(DISTINCT UserID) AS users FROM hits GROUP BY RegionID ORDER BY users DESC, RegionID LIMIT 10;
SELECT RegionID, sum(AdvEngineID), count(*) AS n, avg(ResolutionWidth), count(DISTINCT UserID) FROM hits
  GROUP BY RegionID ORDER BY n DESC, RegionID LIMIT 10;
SELECT MobilePhoneModel, count(DISTINCT UserID) AS users FROM hits WHERE MobilePhoneModel <> ''
  GROUP BY MobilePhoneModel ORDER BY users DESC, MobilePhoneModel LIMIT 10;
SELECT MobilePhone, MobilePhoneModel, count(DISTINCT UserID) AS users FROM hits WHERE MobilePhoneModel <> ''
  GROUP BY MobilePhone, MobilePhoneModel ORDER BY users DESC, MobilePhone, MobilePhoneModel LIMIT 10;
SELECT SearchPhrase, count(*) AS n FROM hits WHERE SearchPhrase <> ''
  GROUP BY SearchPhrase ORDER BY n DESC, SearchPhrase LIMIT 10;
SELECT SearchPhrase, count(DISTINCT UserID) AS users FROM hits WHERE SearchPhrase <> ''
  GROUP BY SearchPhrase ORDER BY users DESC, SearchPhrase LIMIT 10;
SELECT SearchEngineID, SearchPhrase, count(*) AS n FROM hits WHERE SearchPhrase <> ''
  GROUP BY SearchEngineID, SearchPhrase ORDER BY n DESC, SearchEngineID, SearchPhrase LIMIT 10;
SELECT UserID, count(*) AS n FROM hits GROUP BY UserID ORDER BY n DESC, UserID LIMIT 10;
SELECT UserID, SearchPhrase, count(*) AS n FROM hits
  GROUP BY UserID, SearchPhrase ORDER BY n DESC, UserID, SearchPhrase LIMIT 10;
SELECT UserID, SearchPhrase, count(*) FROM hits GROUP BY UserID, SearchPhrase ORDER BY UserID, SearchPhrase LIMIT 10;
SELECT UserID, extract(MINUTE FROM EventTime) AS m, SearchPhrase, count(*) AS n FROM hits
  GROUP BY UserID, m, SearchPhrase ORDER BY n DESC, UserID, m, SearchPhrase LIMIT 10;
SELECT UserID FROM hits WHERE UserID = {user};
SELECT count(*) FROM hits WHERE URL LIKE '%google%';
SELECT SearchPhrase, min(URL), count(*) AS n FROM hits WHERE URL LIKE '%google%' AND SearchPhrase <> ''
  GROUP BY SearchPhrase ORDER BY n DESC, SearchPhrase LIMIT 10;
SELECT SearchPhrase, min(URL), min(Title), count(*) AS n, count(DISTINCT UserID) FROM hits
  WHERE Title LIKE '%Google%' AND URL NOT LIKE '%.google.%' AND SearchPhrase <> ''
  GROUP BY SearchPhrase ORDER BY n DESC, SearchPhrase LIMIT 10;
SELECT * FROM hits WHERE URL LIKE '%google%' ORDER BY EventTime, WatchID LIMIT 10;
SELECT SearchPhrase FROM hits WHERE SearchPhrase <> '' ORDER BY EventTime, WatchID LIMIT 10;
SELECT SearchPhrase FROM hits WHERE SearchPhrase <> '' ORDER BY SearchPhrase LIMIT 10;
SELECT SearchPhrase FROM hits WHERE SearchPhrase <> '' ORDER BY EventTime, SearchPhrase LIMIT 10;
SELECT CounterID, avg(length(URL)) AS bytes, count(*) FROM hits WHERE URL <> ''
  GROUP BY CounterID HAVING count(*) > {100000} ORDER BY bytes DESC, CounterID LIMIT 25;
SELECT CASE WHEN regexp_like(Referer, '^https?://[^/]+/.*$')
    THEN replace(substring_index(substring_index(Referer, '/', 3), '/', -1), 'www.', '') ELSE Referer END AS origin,
  avg(length(Referer)) AS bytes, count(*), min(Referer) FROM hits WHERE Referer <> ''
  GROUP BY origin HAVING count(*) > {100000} ORDER BY bytes DESC, origin LIMIT 25;
SELECT {sums} FROM hits;
SELECT SearchEngineID, ClientIP, count(*) AS n, sum(IsRefresh), avg(ResolutionWidth) FROM hits WHERE SearchPhrase <> ''
  GROUP BY SearchEngineID, ClientIP ORDER BY n DESC, SearchEngineID, ClientIP LIMIT 10;
SELECT WatchID, ClientIP, count(*) AS n, sum(IsRefresh), avg(ResolutionWidth) FROM hits WHERE SearchPhrase <> ''
  GROUP BY WatchID, ClientIP ORDER BY n DESC, WatchID, ClientIP LIMIT 10;
SELECT WatchID, ClientIP, count(*) AS n, sum(IsRefresh), avg(ResolutionWidth) FROM hits
  GROUP BY WatchID, ClientIP ORDER BY n DESC, WatchID, ClientIP LIMIT 10;
SELECT URL, count(*) AS n FROM hits GROUP BY URL ORDER BY n DESC, URL LIMIT 10;
SELECT 1, URL, count(*) AS n FROM hits GROUP BY 1, URL ORDER BY n DESC, URL LIMIT 10;
SELECT ClientIP, ClientIP - 1, ClientIP - 2, ClientIP - 3, count(*) AS n FROM hits
  GROUP BY ClientIP, ClientIP - 1, ClientIP - 2, ClientIP - 3 ORDER BY n DESC, ClientIP LIMIT 10;
SELECT URL, count(*) AS n FROM hits WHERE {site in July} AND DontCountHits = 0 AND IsRefresh = 0 AND URL <> ''
  GROUP BY URL ORDER BY n DESC, URL LIMIT 10;
SELECT Title, count(*) AS n FROM hits WHERE {site in July} AND DontCountHits = 0 AND IsRefresh = 0 AND Title <> ''
  GROUP BY Title ORDER BY n DESC, Title LIMIT 10;
SELECT URL, count(*) AS n FROM hits WHERE {site in July} AND IsRefresh = 0 AND IsLink <> 0 AND IsDownload = 0
  GROUP BY URL ORDER BY n DESC, URL LIMIT 10 OFFSET {1000};
SELECT TraficSourceID, SearchEngineID, AdvEngineID,
  CASE WHEN SearchEngineID = 0 AND AdvEngineID = 0 THEN Referer ELSE '' END AS origin, URL, count(*) AS n FROM hits
  WHERE {site in July} AND IsRefresh = 0 GROUP BY TraficSourceID, SearchEngineID, AdvEngineID, origin, URL
  ORDER BY n DESC, TraficSourceID, SearchEngineID, AdvEngineID, origin, URL LIMIT 10 OFFSET {1000};
SELECT URLHash, EventDate, count(*) AS n FROM hits
  WHERE {site in July} AND IsRefresh = 0 AND TraficSourceID IN (-1, 6) AND RefererHash = {referer}
  GROUP BY URLHash, EventDate ORDER BY n DESC, URLHash, EventDate LIMIT 10 OFFSET {100};
SELECT WindowClientWidth, WindowClientHeight, count(*) AS n FROM hits
  WHERE {site in July} AND IsRefresh = 0 AND DontCountHits = 0 AND URLHash = {url}
  GROUP BY WindowClientWidth, WindowClientHeight
  ORDER BY n DESC, WindowClientWidth, WindowClientHeight LIMIT 10 OFFSET {10000};
SELECT date_format(EventTime, '%Y-%m-%dT%H:%i:00') AS m, count(*) FROM hits
  WHERE CounterID = {site} AND EventDate >= '2013-07-14' AND EventDate <= '2013-07-15'
    AND IsRefresh = 0 AND DontCountHits = 0
  GROUP BY m ORDER BY m LIMIT 10 OFFSET {1000};
