//! A scratch database on the given server, and a scratch server.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use pgsluice::postgres::{ConnectOptions, SqlConnection};
use tempfile::TempDir;

const NOBODY_UID: u32 = 65534;

fn get_server_url() -> String {
    std::env::var("PGSLUICE_TEST_POSTGRES").expect("PGSLUICE_TEST_POSTGRES must be set")
}

pub async fn open_connection(conninfo: &str) -> SqlConnection {
    ConnectOptions::from_connection_string(conninfo).unwrap().connect_sql().await.unwrap()
}

/// Waits until `query` returns true.
pub async fn wait_until(sql: &SqlConnection, query: &str) {
    for _ in 0..3000 {
        if sql.query_one(query, &[]).await.unwrap().get(0) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("timed out waiting for: {query}");
}

pub struct ScratchDatabase {
    pub name: String,
    pub url: String,
    /// Its search path is `public`.
    pub sql: SqlConnection,
}

impl ScratchDatabase {
    pub async fn create_database() -> Self {
        let name = format!("test_{}", fastrand::u64(..));
        open_connection(&get_server_url()).await.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
        let url = format!("{}/{name}", get_server_url());
        let sql = open_connection(&url).await;
        sql.batch_execute("SET search_path = public").await.unwrap();
        Self { name, url, sql }
    }

    pub async fn execute_sql(&self, statements: &str) {
        self.sql.batch_execute(statements).await.unwrap();
    }
}

impl Drop for ScratchDatabase {
    fn drop(&mut self) {
        let name = self.name.clone();
        let drop_database = async move {
            let sql = open_connection(&get_server_url()).await;
            let slots = format!("pg_replication_slots WHERE database = '{name}' AND active");
            wait_until(&sql, &format!("SELECT count(pg_terminate_backend(active_pid)) = 0 FROM {slots}")).await;
            sql.batch_execute(&format!("DROP DATABASE {name} (FORCE)")).await.unwrap();
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime.block_on(drop_database)).join().unwrap();
    }
}

/// Listens on loopback, and on a Unix socket in its directory with trust authentication.
pub struct ScratchServer {
    directory: TempDir,
    bin_directory: PathBuf,
    pub port: u16,
}

impl ScratchServer {
    pub async fn initialize_cluster() -> Self {
        let query = "SELECT setting FROM pg_config WHERE name = 'BINDIR'";
        let bin_directory =
            open_connection(&get_server_url()).await.query_one(query, &[]).await.unwrap().get::<_, &str>(0).into();
        let directory = tempfile::tempdir().unwrap();
        // PostgreSQL refuses to run as root.
        if directory.path().metadata().unwrap().uid() == 0 {
            chown(&directory, Some(NOBODY_UID), Some(NOBODY_UID)).unwrap();
        }
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = Self { directory, bin_directory, port };
        server.run_program(
            server.bin_directory.join("initdb"),
            "-D data -U postgres -E UTF8 -A trust --no-locale --no-sync",
        );
        server
    }

    pub fn start_server(&self, settings: &str, hba: &str) {
        let (port, directory) = (self.port, self.directory.path().display());
        let listen = format!("listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = '{directory}'");
        self.write_file("data/postgresql.conf", &format!("{listen}\nfsync = off\n{settings}"));
        self.write_file("data/pg_hba.conf", &format!("local all all trust\n{hba}"));
        self.run_program(self.bin_directory.join("pg_ctl"), "start -D data -l log");
    }

    pub fn build_socket_conninfo(&self, user: &str) -> String {
        format!("host={} port={} user={user} dbname=postgres", self.directory.path().display(), self.port)
    }

    pub fn get_path(&self, name: &str) -> String {
        self.directory.path().join(name).to_str().unwrap().to_owned()
    }

    pub fn write_file(&self, name: &str, text: &str) {
        let (path, owner) = (self.get_path(name), self.directory.path().metadata().unwrap().uid());
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        chown(&path, Some(owner), None).unwrap();
    }

    pub fn run_program(&self, program: impl AsRef<Path>, arguments: &str) {
        let output = self.build_command(program.as_ref(), arguments).output().unwrap();
        let log = fs::read_to_string(self.get_path("log")).unwrap_or_default();
        assert!(output.status.success(), "{}{log}", String::from_utf8_lossy(&output.stderr));
    }

    fn build_command(&self, program: &Path, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments.split(' '))
            .current_dir(&self.directory)
            .uid(self.directory.path().metadata().unwrap().uid());
        command
    }
}

impl Drop for ScratchServer {
    fn drop(&mut self) {
        self.build_command(&self.bin_directory.join("pg_ctl"), "stop -D data -m immediate").output().unwrap();
    }
}
