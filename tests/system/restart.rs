//! A separate `tideline serve` that is stopped and started again on its directory.

use std::path::Path;
use std::{fs, io};

use anyhow::Result;
use tonic::Code;

use crate::bank::Bank;
use crate::fixture::{eventually, execute_all, playground, refusal, replica};

const HARMS: [fn(&Path) -> io::Result<()>; 2] = [
    |path| fs::write(path, Vec::from_iter(fs::read(path)?.iter().map(|byte| byte ^ 1))),
    |path| fs::remove_file(path),
];

#[tokio::test]
async fn a_replica_killed_under_load_comes_back_with_every_transfer() -> Result<()> {
    let cluster = playground(&["--empty", "--replicas", "0"]).await?;
    let bank = Bank::create(&cluster).await?;
    let dir = tempfile::tempdir()?;
    let lives = async {
        for (while_up, while_down) in [(200, 100), (300, 350), (50, 250)] {
            let server = replica(&cluster, dir.path()).await?;
            bank.split([while_up], &mut [server.session().await?]).await?;
            drop(server);
            bank.split([while_down], &mut []).await?;
        }
        let server = replica(&cluster, dir.path()).await?;
        bank.round(&mut [server.session().await?]).await?;
        Ok(server)
    };
    let server = bank.during(lives).await?;
    bank.close(&mut server.session().await?, 7).await?;
    server.stop().await?;
    cluster.stop().await
}

#[tokio::test]
async fn a_replica_stopped_cleanly_catches_up_on_rows_and_tables() -> Result<()> {
    let cluster = playground(&["--empty", "--replicas", "0"]).await?;
    let mut writer = cluster.session().await?;
    let before = [
        "CREATE TABLE kept (id BIGINT PRIMARY KEY, v BIGINT)",
        "CREATE TABLE emptied (id BIGINT PRIMARY KEY)",
        "INSERT INTO kept VALUES (1, 10), (2, 20), (3, 30)",
        "INSERT INTO emptied VALUES (1)",
    ];
    execute_all(&mut writer, &before).await?;

    let dir = tempfile::tempdir()?;
    let server = replica(&cluster, dir.path()).await?;
    let mut reader = server.session().await?;
    assert_eq!(reader.integer("SELECT sum(v) FROM kept").await?, 60);
    assert_eq!(reader.integer("SELECT count(*) FROM emptied").await?, 1);
    let status = refusal(reader.execute("DELETE FROM kept").await)?;
    assert_eq!(status.code(), Code::FailedPrecondition, "{status}");
    assert!(status.message().contains("read-only"), "{status}");
    server.stop().await?;

    let meanwhile = [
        "UPDATE kept SET v = 21 WHERE id = 2",
        "DELETE FROM kept WHERE id = 3",
        "TRUNCATE TABLE emptied",
        "CREATE TABLE added (id BIGINT PRIMARY KEY)",
        "INSERT INTO added VALUES (7)",
    ];
    execute_all(&mut writer, &meanwhile).await?;

    let server = replica(&cluster, dir.path()).await?;
    let mut reader = server.session().await?;
    assert_eq!(reader.query("SELECT * FROM kept ORDER BY id").await?.lines(), ["1|10", "2|21"]);
    assert_eq!(reader.integer("SELECT count(*) FROM emptied").await?, 0);
    assert_eq!(reader.integer("SELECT id FROM added").await?, 7);
    server.stop().await?;
    cluster.stop().await
}

#[tokio::test]
async fn a_damaged_or_missing_log_or_checkpoint_is_copied_again() -> Result<()> {
    let cluster = playground(&["--empty", "--replicas", "0"]).await?;
    let mut writer = cluster.session().await?;
    let setup = ["CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT)", "INSERT INTO t VALUES (1, 0), (9, 0)"];
    execute_all(&mut writer, &setup).await?;
    let dir = tempfile::tempdir()?;
    let mut server = replica(&cluster, dir.path()).await?;
    for (round, (store, harm)) in
        (1..).zip(["raft", "meta"].into_iter().flat_map(|store| HARMS.map(|harm| (store, harm))))
    {
        writer.execute(&format!("SPLIT TABLE t BY ({round})")).await?;
        writer.execute("UPDATE t SET v = v + 1").await?;
        assert_eq!(server.session().await?.integer("SELECT sum(v) FROM t").await?, 2 * round);
        server.kill()?;
        for file in fs::read_dir(dir.path().join(store))? {
            Some(file?.path()).filter(|path| path.is_file()).map_or(Ok(()), |path| harm(&path))?;
        }
        server = replica(&cluster, dir.path()).await?;
        let mut reader = server.session().await?;
        let sum = eventually("a new copy", async || Ok(reader.integer("SELECT sum(v) FROM t").await.ok()));
        assert_eq!(sum.await?, 2 * round, "after harm to {store}/");
    }
    server.stop().await?;
    cluster.stop().await
}

#[tokio::test]
async fn damaged_and_missing_files_are_never_served_and_are_copied_again() -> Result<()> {
    let cluster = playground(&["--empty", "--replicas", "0"]).await?;
    let setup = ["CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT)", "INSERT INTO t VALUES (1, 10), (2, 20)"];
    execute_all(&mut cluster.session().await?, &setup).await?;
    let dir = tempfile::tempdir()?;
    replica(&cluster, dir.path()).await?.stop().await?;
    for harm in HARMS {
        let files: Vec<_> = fs::read_dir(dir.path().join("columns"))?.collect::<io::Result<_>>()?;
        assert!(!files.is_empty());
        files.iter().try_for_each(|file| harm(&file.path()))?;

        let server = replica(&cluster, dir.path()).await?;
        let mut reader = server.session().await?;
        let status = refusal(reader.integer("SELECT sum(v) FROM t").await)?;
        assert!(status.message().contains("is damaged"), "{status}");
        let sum = eventually("a new copy", async || Ok(reader.integer("SELECT sum(v) FROM t").await.ok()));
        assert_eq!(sum.await?, 30);
        let is_gone = async || Ok(files.iter().all(|file| !file.path().exists()).then_some(()));
        eventually("the damaged files to go", is_gone).await?;
        server.stop().await?;
    }
    cluster.stop().await
}
