//! Connections, the replication protocol and publication checks, against real servers.
//!
//! `PGSLUICE_TEST_POSTGRES` is a superuser's URL, without a database, for a server on this machine with
//! `wal_level = logical`. Tests that need other settings start their own server from the same programs.

mod connecting;
mod preflight;
mod servers;
mod streaming;
mod writes;
