//! The HTTP server of `run`: metrics, probes, status and schemas. No route changes anything or returns a row.
//!
//! Probes, metrics and status are served from memory, so a slow or unreachable PostgreSQL or Kafka never delays them.

mod history;
mod page;
mod status_response;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::monitoring::{ProcessState, ProcessStatus, install_recorder, render_metrics};
use crate::client::clock::get_unix_micros;
use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, Result};
use crate::registry::SchemaRegistry;
use history::{SAMPLE_INTERVAL, StatusHistory};
use status_response::StatusResponse;

#[derive(Clone)]
struct HttpState {
    pipeline_name: String,
    status: watch::Receiver<ProcessStatus>,
    history: watch::Sender<StatusHistory>,
    metrics: PrometheusHandle,
}

/// Binds the address of `--listen`, and serves it in a background task.
pub async fn start_http_server(
    pipeline: &Pipeline,
    status: watch::Receiver<ProcessStatus>,
    registry: &SchemaRegistry,
) -> Result<()> {
    let address = pipeline.config.listen;
    let listener = TcpListener::bind(address).await.map_err(|error| {
        let cause = format!("cannot listen on {address}: {error}");
        Error::new(ErrorCode::ListenFailed, cause, "give another address with --listen")
    })?;
    let (history, metrics) = (watch::Sender::default(), install_recorder());
    let state = HttpState { pipeline_name: pipeline.name.clone(), status, history, metrics };
    let routes = Router::new()
        .route("/", get(page::get_page))
        .route("/status", get(get_status))
        .route("/metrics", get(get_metrics))
        .route("/livez", get("ok\n"))
        .route("/readyz", get(get_readiness))
        .with_state(state.clone())
        .merge(registry.build_routes());
    tokio::spawn(axum::serve(listener, routes).into_future());
    tokio::spawn(record_samples(state));
    Ok(())
}

async fn record_samples(state: HttpState) {
    loop {
        state.history.send_modify(|history| history.record_sample(&state.status.borrow(), get_unix_micros()));
        // Histogram samples accumulate until they are aggregated, whether or not a scrape occurs.
        state.metrics.run_upkeep();
        tokio::time::sleep(SAMPLE_INTERVAL).await;
    }
}

async fn get_status(State(state): State<HttpState>) -> Json<StatusResponse> {
    Json(StatusResponse::new(&state.pipeline_name, &state.status.borrow(), &state.history.borrow(), get_unix_micros()))
}

async fn get_metrics(State(state): State<HttpState>) -> String {
    render_metrics(&state.metrics, &state.status.borrow())
}

async fn get_readiness(State(state): State<HttpState>) -> (StatusCode, String) {
    let condition = &state.status.borrow().condition;
    let is_ready = condition.is_running() || *condition == ProcessState::Standby;
    let detail = condition.get_error().map(|error| format!(": {error}")).unwrap_or_default();
    let status_code = if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status_code, format!("{}{detail}\n", condition.get_name()))
}
