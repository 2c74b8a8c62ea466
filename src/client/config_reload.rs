//! Reloads a running pipeline's config file. A file that is invalid or still being written is never used.

use std::sync::Arc;
use std::time::Duration;

use super::pipeline::Pipeline;
use crate::config::{Config, GlobalFlags};
use crate::error::{Error, log_error};

/// A changed config file is used only when two reads this far apart are equal.
const CONFIG_REREAD_DELAY: Duration = Duration::from_millis(100);

impl Pipeline {
    /// Enables [`Self::reload_config`], if `flags` lead to a config file.
    pub fn with_config_reload(self, flags: &GlobalFlags) -> Self {
        let reload_flags =
            flags.find_config_file().map(|path| GlobalFlags { config: Some(path.into()), ..flags.clone() });
        Self { reload_flags, ..self }
    }

    /// Returns the pipeline with the config file's current contents, or `None` if no reloadable setting has changed.
    pub async fn reload_config(&self) -> Option<Self> {
        let mut config = self.read_changed_config()?;
        // A partially written file may be valid and lack its rules.
        if config.has_no_tables_or_rules() && self.config.has_rules() {
            tracing::warn!(
                event = "config_reload_refused",
                mend = "if that is intended, restart with --drop-rules",
                "keeping the previous config, because the file now has no tables"
            );
            return None;
        }
        loop {
            tokio::time::sleep(CONFIG_REREAD_DELAY).await;
            if std::mem::replace(&mut config, self.read_changed_config()?) == config {
                break;
            }
        }
        let config = Arc::new(config);
        self.latest_config.send_replace(Arc::clone(&config));
        Some(Self { config, drop_rules: false, ..self.clone() })
    }

    /// The settings that identify the pipeline and its servers keep the values that they had at the start.
    fn read_changed_config(&self) -> Option<Config> {
        let log_failure =
            |error: &Error| log_error!(warn, error, event = "config_reload_failed", "keeping the previous config");
        let mut config = Config::from_flags(self.reload_flags.as_ref()?).inspect_err(log_failure).ok()?;
        let current = &*self.config;
        (config.name, config.listen) = (current.name.clone(), current.listen);
        (config.postgres, config.kafka.brokers) = (current.postgres.clone(), current.kafka.brokers.clone());
        (config.publication, config.registry) = (current.publication.clone(), current.registry.clone());
        config.flag_tables.clone_from(&current.flag_tables);
        (config != *self.config).then_some(config)
    }
}
