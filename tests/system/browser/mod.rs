//! The dashboard, in a real browser.

mod driver;

use anyhow::Result;
use driver::{Browser, ENTER};
use serde_json::json;

use crate::monitoring::{MARKUP, Scene};

/// The seconds in a text such as `4.2 ms` or `3 s`. An idle table has none.
fn seconds(text: &str) -> f64 {
    let (number, unit) = text.split_once(' ').unwrap_or_default();
    number.parse().unwrap_or(0.0) / if unit == "ms" { 1000.0 } else { 1.0 }
}

/// The height in pixels of what the lag chart draws for one part.
fn drawn(part: &str) -> String {
    format!("document.querySelector('#lag-chart [data-ink={part}]')?.getBBox().height ?? 0")
}

#[tokio::test]
async fn the_dashboard_shows_the_lag_of_a_held_lock_and_names_its_transaction() -> Result<()> {
    let Some(browser) = Browser::start().await? else {
        eprintln!("skipped: there is no chromedriver on PATH, and CHROMEDRIVER is not set");
        return Ok(());
    };
    let mut scene = Scene::new().await?;
    browser.emulate(1280, "light").await?;
    browser.open(&scene.server.http_url().await?).await?;
    browser.text("#headline", |text| text.starts_with("Nothing is blocking:")).await?;
    browser.text("#lag .figure", |text| seconds(text) < 1.0).await?;

    let (start_ts, region) = scene.hold_a_lock().await?;
    let first = seconds(&browser.text("#lag .figure", |text| seconds(text) >= 1.0).await?);
    browser.text("#lag .figure", |text| seconds(text) >= first + 2.0).await?;
    let blocker =
        format!("test.orders is held back: transaction {start_ts} has blocked region {region} for ");
    browser.text("#headline", |text| text.starts_with(&blocker)).await?;
    browser.text("#locks", |text| text.contains(&start_ts.to_string())).await?;
    browser.text("#lag", |text| text.contains("Mostly lock wait")).await?;
    browser.text("#detail-name", |text| text == "test.orders").await?;
    assert!(browser.evaluate(&drawn("lock_wait")).await?.as_f64() > Some(50.0));

    names_and_sql_stay_text(&browser, &mut scene).await?;
    the_keyboard_reaches_the_blocked_region(&browser, region).await?;
    every_look_fits_its_window(&browser).await?;

    scene.release(start_ts).await?;
    browser.text("#headline", |text| text.starts_with("Nothing is blocking")).await?;
    assert_eq!(browser.errors().await?, json!([]));
    scene.server.stop().await?;
    browser.text("#headline", |text| text.starts_with("The replica does not answer")).await?;
    browser.close().await
}

async fn names_and_sql_stay_text(browser: &Browser, scene: &mut Scene) -> Result<()> {
    let sql = "SELECT '<img src=nowhere>'";
    scene.session.query(sql).await?;
    browser.text("#queries", |text| text.contains(sql)).await?;
    browser.text("#tables", |text| text.contains(MARKUP)).await?;
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main u').length").await?, 0);
    Ok(())
}

async fn the_keyboard_reaches_the_blocked_region(browser: &Browser, region: u64) -> Result<()> {
    browser.tab_to("filter").await?;
    browser.press("<U>").await?;
    browser.text("#tables", |text| text.contains(MARKUP) && !text.contains("orders")).await?;
    browser.press(&[driver::TAB, ENTER].concat()).await?;
    browser.text("#detail-name", |text| text.contains(MARKUP)).await?;
    browser.tab_to("map").await?;
    browser.press("n").await?;
    browser
        .text("#region", |text| text.starts_with(&format!("Region {region} of test.orders: blocked")))
        .await?;
    browser.press(ENTER).await?;
    browser.text("#detail-name", |text| text == "test.orders").await.map(drop)
}

async fn every_look_fits_its_window(browser: &Browser) -> Result<()> {
    let mut backgrounds = Vec::new();
    for (width, scheme) in [(1280, "light"), (1280, "dark"), (360, "light")] {
        browser.emulate(width, scheme).await?;
        // The charts are drawn again with the next answer.
        let before = browser.text("#headline", |_| true).await?;
        browser.text("#headline", |text| text != before).await?;
        assert!(
            browser.evaluate("document.documentElement.scrollWidth").await?.as_u64() <= Some(width.into())
        );
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor").await?);
        browser.screenshot(&format!("{scheme}-{width}")).await?;
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    Ok(())
}
