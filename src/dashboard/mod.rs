//! The freshness dashboard: a page that is compiled into the binary, and the JSON that it asks for.
//!
//! The page's files are served as they are written. It loads nothing from elsewhere.

mod view;

use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::header;
use axum::routing::get;
use axum::{Json, Router};

use crate::http::Subject;

/// However many pages are open, a report is gathered no more often than this.
const VIEW_AGE: Duration = Duration::from_millis(500);
/// A region is described from the report that the map was drawn from.
const REGION_AGE: Duration = Duration::from_secs(2);

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/dashboard/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/dashboard/mark.svg", "image/svg+xml", include_str!("mark.svg")),
    ("/dashboard/app.js", SCRIPT, include_str!("app.js")),
    ("/dashboard/charts.js", SCRIPT, include_str!("charts.js")),
    ("/dashboard/dom.js", SCRIPT, include_str!("dom.js")),
    ("/dashboard/format.js", SCRIPT, include_str!("format.js")),
    ("/dashboard/map.js", SCRIPT, include_str!("map.js")),
    ("/dashboard/panels.js", SCRIPT, include_str!("panels.js")),
];

pub fn routes() -> Router<Subject> {
    let page = async |State(subject): State<Subject>, Query(wishes): Query<view::Wishes>| {
        subject.page(VIEW_AGE, move |report| Json(view::page(report, &wishes))).await
    };
    let region = async |State(subject): State<Subject>, Query(place): Query<view::Place>| {
        subject.page(REGION_AGE, move |report| Json(view::region(report, &place))).await
    };
    let routes = Router::new().route("/dashboard/view", get(page)).route("/dashboard/region", get(region));
    FILES.into_iter().fold(routes, |routes, (path, kind, text)| {
        routes.route(path, get(([(header::CONTENT_TYPE, kind)], text)))
    })
}
