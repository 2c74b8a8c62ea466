//! A safe, blocking wrapper for librdkafka's C API. It makes no decisions about delivery.
//!
//! Every handle that is created from a client keeps that client alive, because librdkafka must destroy the client last.

mod admin;
mod callbacks;
mod client;
mod consume;
mod ffi;
mod header_pool;
mod oauthbearer;
mod produce;

pub use admin::{ConfigResourceKind, CreationMode, NewTopic, OffsetBound, TopicDescription};
pub use callbacks::AcknowledgedRun;
pub use client::{Broker, ClusterMetadata, NativeClient, NativeTopic};
pub use consume::{ConsumedRecord, FetchResult, Fetcher};
pub use ffi::REQUEST_TIMEOUT;
