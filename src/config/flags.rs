//! The flags and environment variables that every command takes. They override the config file.

use std::path::{Path, PathBuf};

use super::secret::read_secret;
use super::{Config, file, values};
use crate::error::{Error, ErrorCode, Result};

const DEFAULT_CONFIG_FILE: &str = "pgsluice.toml";
/// The default of `load.max_spill_megabytes`, so that a deployment can set it beside the volume.
const MAX_SPILL_VARIABLE: &str = "PGSLUICE_MAX_SPILL_MEGABYTES";

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Pipeline")]
pub struct GlobalFlags {
    /// The source database, as a URL or keyword string; omitted parts come from the PG* environment variables and
    /// .pgpass
    #[arg(long, global = true, env = "PGSLUICE_POSTGRES", hide_env_values = true, value_name = "URL")]
    pub postgres: Option<String>,

    /// Kafka brokers, separated by commas
    #[arg(long, global = true, env = "PGSLUICE_BROKERS", hide_env_values = true, value_name = "HOST:PORT")]
    pub brokers: Option<String>,

    /// The publication to stream
    #[arg(long, global = true, env = "PGSLUICE_PUBLICATION", hide_env_values = true, value_name = "NAME")]
    pub publication: Option<String>,

    /// The pipeline's name, which determines its slot, topics and transactional id [default: the database's name]
    #[arg(long, global = true, env = "PGSLUICE_NAME", hide_env_values = true)]
    pub name: Option<String>,

    /// The URL of a schema registry with Confluent's API [default: the embedded registry]
    #[arg(long, global = true, env = "PGSLUICE_REGISTRY", hide_env_values = true, value_name = "URL")]
    pub registry: Option<String>,

    /// The address at which `run` serves metrics, status and schemas [default: 127.0.0.1:8432]
    #[arg(long, global = true, env = "PGSLUICE_LISTEN", hide_env_values = true, value_name = "IP:PORT")]
    pub listen: Option<String>,

    /// The config file [default: pgsluice.toml, if present]
    #[arg(long, global = true, env = "PGSLUICE_CONFIG", hide_env_values = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl GlobalFlags {
    /// The file need not exist.
    pub fn get_config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG_FILE))
    }

    /// The config file, if there is one.
    pub fn find_config_file(&self) -> Option<&Path> {
        Some(self.get_config_path()).filter(|path| self.config.is_some() || path.exists())
    }
}

impl Config {
    pub fn from_flags(flags: &GlobalFlags) -> Result<Self> {
        flags.find_config_file().map(file::read_config).transpose()?.unwrap_or_default().with_flags(flags)
    }

    pub fn with_flags(self, flags: &GlobalFlags) -> Result<Self> {
        let mut config = self;
        // An empty value counts as unset, because deployment templates often produce one.
        let get_value = |flag: &Option<String>| flag.clone().filter(|text| !text.is_empty());
        let build_invalid_error = |flag: &str, value: &str, expected: &str| {
            let variable = flag.to_uppercase();
            Error::new(
                ErrorCode::ConfigInvalid,
                format!("--{flag} (or PGSLUICE_{variable}) is not valid: {value:?}"),
                format!("give {expected}"),
            )
        };
        config.postgres.url = get_value(&flags.postgres).unwrap_or(config.postgres.url);
        config.kafka.brokers = get_value(&flags.brokers).or(config.kafka.brokers);
        config.publication.name = get_value(&flags.publication).or(config.publication.name);
        config.registry.url = get_value(&flags.registry).or(config.registry.url);
        if let Some(name) = get_value(&flags.name) {
            config.name = Some(
                values::parse_name(name.clone()).map_err(|expected| build_invalid_error("name", &name, expected))?,
            );
        }
        if let Some(listen) = get_value(&flags.listen) {
            config.listen =
                values::parse_listen(&listen).map_err(|expected| build_invalid_error("listen", &listen, expected))?;
        }
        config.masks.hmac_key = match &config.masks.hmac_key_file {
            Some(path) => Some(read_secret(path)?),
            None => config.masks.hmac_key.or_else(|| std::env::var("PGSLUICE_HMAC_KEY").ok()),
        };
        if config.load.max_spill_megabytes.is_none()
            && let Some(text) = get_value(&std::env::var(MAX_SPILL_VARIABLE).ok())
        {
            let megabytes = text.parse().ok().filter(|megabytes| *megabytes > 0).ok_or_else(|| {
                let cause = format!("{MAX_SPILL_VARIABLE} is not valid: {text:?}");
                Error::new(ErrorCode::ConfigInvalid, cause, "give a positive number of megabytes")
            })?;
            config.load.max_spill_megabytes = Some(megabytes);
        }
        Ok(config)
    }
}
