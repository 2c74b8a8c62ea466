//! A pipeline's names and connection settings, derived from its config.

use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::pipeline_names::{derive_lock_key, derive_pipeline_name, derive_slot_name};
use super::row_limit::build_row_limit;
use crate::config::{Config, GlobalFlags};
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::Cluster;
use crate::policy::build_mask_secrets;
use crate::postgres::table_reader::RowLimit;
use crate::postgres::{ConnectOptions, SqlConnection};
use crate::registry::SchemaRegistry;

#[derive(Clone)]
pub struct Pipeline {
    pub config: Arc<Config>,
    pub name: String,
    pub slot_name: String,
    pub connect_options: ConnectOptions,
    /// `run --drop-rules`. It applies to the config that the process started with, and to no later version of the file.
    pub drop_rules: bool,
    /// The source of the config, if the process reloads it.
    pub(super) reload_flags: Option<GlobalFlags>,
    /// The config that any clone loaded last. The schema registry outlives a reload, and needs its Kafka credentials.
    pub(super) latest_config: watch::Sender<Arc<Config>>,
    /// The cluster that any clone built last. It has the idle Kafka clients.
    pub(super) latest_cluster: Arc<Mutex<Option<Cluster>>>,
}

impl Pipeline {
    pub fn new(mut config: Config) -> Result<Self> {
        let connect_options =
            ConnectOptions::from_connection_string(&config.postgres.url)?.with_configured_password(&config.postgres);
        let name = config.name.get_or_insert_with(|| derive_pipeline_name(connect_options.get_database())).clone();
        let slot_name = derive_slot_name(&name);
        let connect_options = connect_options.with_slot_name(&slot_name);
        if config.publication.name.is_none() && !config.tables.is_empty() {
            config.publication.name = Some(slot_name.clone());
        }
        let config = Arc::new(config);
        let latest_config = watch::Sender::new(Arc::clone(&config));
        let (drop_rules, reload_flags, latest_cluster) = (false, None, Arc::default());
        Ok(Self { config, name, slot_name, connect_options, drop_rules, reload_flags, latest_config, latest_cluster })
    }

    /// The same pipeline on another PostgreSQL server.
    pub fn with_connect_options(&self, connect_options: ConnectOptions) -> Self {
        Self { connect_options: connect_options.with_configured_password(&self.config.postgres), ..self.clone() }
    }

    /// See [`ConnectOptions::pin_server`].
    pub async fn pin_server(&self) -> Result<Self> {
        Ok(Self { connect_options: self.connect_options.pin_server().await?, ..self.clone() })
    }

    /// Reads the secret files again at each call. The results share their clients until a secret or a setting changes.
    pub fn build_cluster(&self) -> Result<Cluster> {
        let cluster = Cluster::from_config(&self.latest_config.borrow().kafka)?;
        let mut latest_cluster = self.latest_cluster.lock().unwrap();
        latest_cluster.take_if(|latest| !latest.has_same_settings(&cluster));
        Ok(latest_cluster.get_or_insert(cluster).clone())
    }

    /// Makes later calls open new connections to Kafka.
    pub fn discard_kafka_clients(&self) {
        self.latest_cluster.lock().unwrap().take().inspect(Cluster::close_idle_clients);
    }

    pub fn build_registry(&self) -> Result<SchemaRegistry> {
        let pipeline = self.clone();
        SchemaRegistry::new(move || pipeline.build_cluster(), &self.config.registry, &self.config.topics)
    }

    pub fn build_row_limit(&self) -> Result<RowLimit> {
        Ok(build_row_limit(self.build_cluster()?.get_max_record_bytes(), build_mask_secrets(&self.config)))
    }

    pub fn get_publication_name(&self) -> Result<&str> {
        self.config.publication.name.as_deref().ok_or_else(|| {
            let mend = "name one with --publication, or have `run --table TABLE` create one";
            Error::new(ErrorCode::ConfigInvalid, "no publication is given", mend)
        })
    }

    pub fn has_outbox(&self) -> bool {
        !self.config.outbox.prefixes.is_empty()
    }

    /// `include_prefixes` is ignored by a server that cannot stream logical messages, as it has none to send.
    pub fn reads_logical_messages(&self, sql: &SqlConnection) -> bool {
        self.has_outbox() || (!self.config.outbox.include_prefixes.is_empty() && sql.get_major_version() >= 14)
    }

    /// Returns an error if the config has an outbox and the server's version does not support it.
    pub fn find_outbox_error(&self, sql: &SqlConnection) -> Option<Error> {
        let version = sql.get_major_version();
        (self.has_outbox() && version < 14).then(|| {
            let cause = format!(
                "outbox.prefixes is set, but PostgreSQL streams logical decoding messages only from version 14, and \
                 the server has version {version}"
            );
            let mend = "upgrade the server, or remove the setting and publish an outbox table";
            Error::new(ErrorCode::OutboxUnsupported, cause, mend)
        })
    }

    /// The key of the advisory lock that the leader holds on its replication connection.
    pub fn get_lock_key(&self) -> i64 {
        derive_lock_key(&self.name)
    }
}
