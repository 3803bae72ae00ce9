//! Each handler reads, decides and writes, which is safe only because of the lock and its fence.

use std::num::NonZeroU32;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use fencelock::ErrorKind;
use fencelock::fence::{Once, once};
use serde::Deserialize;
use sqlx::{query, query_scalar};

use crate::Shop;

type Reply = Result<(StatusCode, &'static str), Failure>;

#[derive(Deserialize)]
pub struct Deduction {
    /// The same in every repeat of a request.
    request_id: String,
    item: String,
    units: NonZeroU32,
}

pub async fn deduct_stock(State(shop): State<Shop>, Json(request): Json<Deduction>) -> Reply {
    let guard = shop.locks.lock(format!("stock:{}", request.item)).await?;
    let mut tx = guard.begin(&shop.pool).await?;
    if once(&mut tx, &request.request_id).await? == Once::Duplicate {
        return Ok((StatusCode::OK, "already deducted\n"));
    }
    // An early return rolls back, so a request that was refused is not remembered as done.
    let stock = query_scalar("SELECT units FROM stock WHERE item = $1").bind(&request.item);
    let Some(units): Option<i64> = stock.fetch_optional(&mut *tx).await? else {
        return Ok((StatusCode::NOT_FOUND, "no such item\n"));
    };
    let left = units - i64::from(request.units.get());
    if left < 0 {
        return Ok((StatusCode::CONFLICT, "sold out\n"));
    }
    let update = query("UPDATE stock SET units = $1 WHERE item = $2");
    update.bind(left).bind(&request.item).execute(&mut *tx).await?;
    tx.commit().await?;
    Ok((StatusCode::OK, "deducted\n"))
}

pub async fn pay(State(shop): State<Shop>, Path(id): Path<i64>) -> Reply {
    let guard = shop.locks.lock(format!("order:{id}")).wait(Duration::from_secs(2)).await?;
    let mut tx = guard.begin(&shop.pool).await?;
    let state = query_scalar::<_, String>("SELECT state FROM orders WHERE id = $1").bind(id);
    match state.fetch_optional(&mut *tx).await?.as_deref() {
        None => return Ok((StatusCode::NOT_FOUND, "no such order\n")),
        Some("CREATED") => {}
        Some(_) => return Ok((StatusCode::OK, "already paid\n")),
    }
    query("INSERT INTO payments VALUES ($1)").bind(id).execute(&mut *tx).await?;
    query("UPDATE orders SET state = 'PAID' WHERE id = $1").bind(id).execute(&mut *tx).await?;
    tx.commit().await?;
    Ok((StatusCode::OK, "paid\n"))
}

pub struct Failure(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        match self.0.downcast_ref().map(fencelock::Error::kind) {
            Some(ErrorKind::Busy) => (StatusCode::CONFLICT, "in progress\n".to_owned()),
            Some(ErrorKind::Invalid) => (StatusCode::BAD_REQUEST, format!("{}\n", self.0)),
            _ => {
                eprintln!("{}", self.0);
                (StatusCode::SERVICE_UNAVAILABLE, "try again\n".to_owned())
            }
        }
        .into_response()
    }
}
