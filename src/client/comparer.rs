//! Gives a comparison the pipeline's connections and settings.

use super::pipeline::Pipeline;
use crate::compare::{TableComparer, TableScanner};
use crate::error::Result;
use crate::kafka::Cluster;
use crate::registry::SchemaRegistry;

impl Pipeline {
    /// It must be called on the async runtime, and connects at its first use.
    pub fn build_comparer(&self, publication: &str) -> Result<TableComparer> {
        self.build_comparer_with_clients(publication, self.build_cluster()?, self.build_registry()?)
    }

    /// A new embedded registry reads its whole topic first, so a process that has one passes it on.
    pub fn build_comparer_with_clients(
        &self,
        publication: &str,
        cluster: Cluster,
        registry: SchemaRegistry,
    ) -> Result<TableComparer> {
        let scanner =
            TableScanner::new(self.connect_options.clone(), publication, self.build_row_limit()?, &self.config.load);
        Ok(TableComparer::new(&self.name, &self.config, scanner, cluster, registry))
    }
}
