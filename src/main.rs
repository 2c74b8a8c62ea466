fn main() -> std::process::ExitCode {
    pgsluice::cli::main()
}
