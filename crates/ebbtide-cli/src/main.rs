//! The `ebbtide` command, without Python.

use std::process::ExitCode;

use ebbtide::internal::Launcher;

fn main() -> ExitCode {
    // Still this program if its file has been replaced or was found through a relative path.
    let launcher =
        Launcher(vec![format!("/proc/{}/exe", std::process::id()).into(), "keeper".into()]);
    ebbtide_cli::main(std::env::args_os(), &launcher).into()
}
