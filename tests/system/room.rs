//! A replica whose disk fills up.

use anyhow::Result;

use crate::fixture::{eventually, execute_all, playground, replica_with};

const SUM: &str = "SELECT sum(v) FROM t";

#[tokio::test]
async fn a_full_disk_pauses_replication_then_withdraws_the_rules_and_both_end_with_room() -> Result<()> {
    let cluster = playground(&["--empty", "--replicas", "0"]).await?;
    let mut writer = cluster.session().await?;
    let setup = ["CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT)", "INSERT INTO t VALUES (1, 0)"];
    execute_all(&mut writer, &setup).await?;
    let rules = format!("http://{}/pd/api/v1/config/rules", cluster.pd_addr().await?);
    let http = reqwest::Client::builder().no_proxy().build()?;
    let has_rules = async || anyhow::Ok(http.get(&rules).send().await?.text().await?.contains("tideline"));

    let dir = tempfile::tempdir()?;
    let junk = dir.path().join("junk");
    for (patience, complaint) in [("1h", "disk is full"), ("0s", "has withdrawn")] {
        let server =
            replica_with(&cluster, dir.path(), &["--disk-limit", "1GiB", "--withdraw-after", patience])
                .await?;
        let mut reader = server.session().await?;
        reader.execute("SET max_execution_time = 500").await?;
        std::fs::File::create(&junk)?.set_len(1 << 30)?;
        let is_paused = async || {
            writer.execute("UPDATE t SET v = v + 1").await?;
            Ok(reader.integer(SUM).await.err().filter(|error| format!("{error:#}").contains(complaint)))
        };
        eventually(complaint, is_paused).await?;
        eventually("the rules", async || Ok((has_rules().await? == (patience == "1h")).then_some(())))
            .await?;

        std::fs::remove_file(&junk)?;
        let sum = eventually("replication to go on", async || Ok(reader.integer(SUM).await.ok())).await?;
        assert_eq!(sum, writer.integer(SUM).await?);
        eventually("the rules", async || Ok(has_rules().await?.then_some(()))).await?;
        server.stop().await?;
    }
    cluster.stop().await
}
